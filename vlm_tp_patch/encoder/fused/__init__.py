"""Fused replacements for a tower's blocks, attention, MLPs and patch embedding, on any number of ranks."""
