"""`vlm-tp-patch bench`: a tower's time with the shim, as a ratio to stock's."""
