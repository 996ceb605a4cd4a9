"""Tiny random checkpoints. Each function takes a folder and fills it."""
