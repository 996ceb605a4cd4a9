"""Preprocesses images faster, with the same bits. It needs Pillow, numpy and torch, and knows nothing of vLLM.

`recording` runs a processor on pixels that have no values, and gives a graph of its operations. `replay` computes that
graph: what shrinks the pixels on the host, and the rest on the GPU.
"""
