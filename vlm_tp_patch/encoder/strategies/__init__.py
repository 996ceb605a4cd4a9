"""The ways to run a batch on a group of ranks. `base.py` has the protocol that the executor asks them by."""
