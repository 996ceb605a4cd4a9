"""Two systems of CUDA graphs. Neither captures a collective, so a rank that replays sends what an eager rank sends.

block_graphs.py (with block_capture, block_signature and piecewise) serves the towers that `fast-kernels` speeds up,
such as vLLM's native ones. It captures each block, once at start-up, at a fixed list of sizes.

tower_graphs.py (with tower_capture and cudnn) serves the timm and Transformers towers that we parallelize. It captures
the tower's entire call, for a few images of one shape, and again if the model changes.
"""
