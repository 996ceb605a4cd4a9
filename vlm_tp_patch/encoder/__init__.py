"""Runs a vision or audio tower on several ranks, and fast. It is written for vLLM, but imports only torch.

There are two kinds of tower. Both hand their batches to `executor.py`, which is the place to start.

| | timm and Transformers towers | vLLM's native towers |
| --- | --- | --- |
| Entry | `tower.py`, set up by `tower_plan.py` | `integration/encoders/native/` |
| A rank holds | the full tower, or in weights mode our shard | vLLM's shard and `replica.py`, or the full tower |
| Strategies | data, sequence or tensor parallel | data parallel, or vLLM's tensor parallel |
| Kernels | the rest of `fused/` | `fused/mlp.py`, `fused/rotary_attention.py`, and vLLM's fused ops |
| CUDA graphs | of the tower's call | vLLM's of the whole encoder, or ours of each block |

The user's mode says what a rank holds: `data` the full tower, `weights` a shard, and `auto` whichever suits the tower.
"""
