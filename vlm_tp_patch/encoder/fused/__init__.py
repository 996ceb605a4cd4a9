"""Faster forms of a tower's parts, on any number of ranks."""
