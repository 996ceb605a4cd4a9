"""The only code that knows vLLM. `catalog.py` lists every patch."""
