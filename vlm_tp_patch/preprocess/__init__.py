"""Prepares images faster, with the same bits. It needs Pillow, numpy and torch, and knows nothing of vLLM."""
