"""What the patches need from vLLM, behind one interface for every release."""
