"""How a vision tower is split and run fast. Needs torch only and knows nothing of vLLM."""
