"""Access to vLLM's internals, one subject in each file, with what differs among its releases.

For a new release: raise `NEWEST_TESTED` in `patching/modules.py`, and run `vlm-tp-patch status` on it. Each patch whose
target has moved shows as `unsupported`; add the new module to its `targets` in `catalog.py`. A renamed function goes
beside the old name, in the `need(...)` or `lookup(...)` that finds it: here, or in the patch if no other uses it.
"""
