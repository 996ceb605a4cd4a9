"""Tensor parallelism: each rank holds and computes its heads and MLP columns."""
