"""CUDA graphs, for calls that take longer to launch than to run.

| File | Job |
| --- | --- |
| `tuning.py` | chooses the sizes: each has to fit in memory, pass validation, and win its own timing |
| `graph.py` | captures and replays one call |
| `signature.py` | which calls a graph can serve |
| `functions.py` | the graphs of some functions at several sizes, with their static inputs |
| `blocks.py`, `tower.py` | route calls to those: of each block in a list, or of a tower that takes a stack of images |

vLLM's own graphs, of a whole encoder or of a prefill, go through `tuning.py` too.
"""
