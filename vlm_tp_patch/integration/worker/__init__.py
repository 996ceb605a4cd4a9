"""Reaching vLLM's workers: settings, agreement among ranks, memory, metrics and the compile cache."""
