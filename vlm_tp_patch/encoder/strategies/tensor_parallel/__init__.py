"""Tensor parallelism: each rank holds and computes its heads and MLP columns.

It is settled when the tower is built, by replacing layers with their shards. So nothing is chosen for each call, and
the strategy that runs such a tower is `baseline.EveryRank`.
"""
