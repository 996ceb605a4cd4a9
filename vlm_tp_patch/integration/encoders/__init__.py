"""Splits the vision towers of the models that vLLM builds."""
