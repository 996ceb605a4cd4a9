"""Sequence parallelism: each rank runs the blocks on its part of every item's tokens, with all the weights.

Only attention looks at other tokens, so the ranks all-gather keys and values once a block. That is as many bytes as
tensor parallelism's all-reduce after attention, and the MLP needs none. What comes before and after the blocks runs on
every rank. `strategy.py` is the place to start.
"""
