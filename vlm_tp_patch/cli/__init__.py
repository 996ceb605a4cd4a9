"""The `vlm-tp-patch` command."""
