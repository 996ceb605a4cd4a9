"""Starts a language model at a TP size that does not divide its heads or its MLP.

`decide.py` makes a plan while vLLM checks its configuration, and `build.py` follows it in each worker.
"""
