"""`vlm-tp-patch plan`: what the shim will do for a model, found by building it without weights."""
