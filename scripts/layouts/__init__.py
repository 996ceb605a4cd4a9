"""The checkpoints and the page of scripts/layouts.py."""
