"""The tokens split: each rank runs the blocks on its part of every item's tokens, with all the weights.

Only attention looks at other tokens, so the ranks gather keys and values once a block. That is as many bytes as the
all-reduce of a split by heads, and the MLP needs none. What comes before and after the blocks runs on every rank.
"""
