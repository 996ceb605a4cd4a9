"""Starts a language model at a TP size that does not divide its heads or widths.

The model is built from a copy of its config with larger counts, and each weight gets zeros on its way in.

1. `decide.py` pads the head counts while vLLM checks its configuration, since the engine sizes its caches by them.
2. `build.py` steps in where a worker builds the model, if heads are padded or stock's build has failed.
3. `plan.py` builds the model on the meta device with and without padding (`trial.py`). The difference says what to
   pad in which tensor (`layout.py`), and a run of each kind of padded layer shows that it is right (`validation.py`).
4. `loading.py` pads the checkpoint's tensors.
"""
