"""What runs around vLLM's building of a model. Start at `stages.py`."""
