"""Computes a recorded graph, on the host and on the GPU."""
