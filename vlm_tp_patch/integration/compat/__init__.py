"""What the patches need from vLLM, in the same form on every release."""
