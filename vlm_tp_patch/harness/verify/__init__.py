"""`vlm-tp-patch verify`: stock's and the shim's answers against a reference."""
