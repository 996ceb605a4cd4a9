"""Building a vLLM model."""
