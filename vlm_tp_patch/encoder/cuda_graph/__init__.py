"""CUDA graphs for each block of a tower whose code is the host's, in a bounded set of sizes.

A call's size is its number of rows: whole images where they are stacked, and tokens where they are packed. Packed
tokens are padded to the next size. Attention among them and every all-reduce run between the graphs, on the real rows,
so a rank that replays sends what a rank that does not sends.
"""
