"""Runs vLLM's CUDA wheels on a CPU, by putting plain PyTorch in place of their compiled kernels.

Engine, scheduler, workers, loaders, models and collectives are all vLLM's own. Decoding is greedy and eager.
"""

import gc
import re
from importlib import import_module, metadata

import wrapt

gc.set_threshold(100_000)  # at the default of 700, collections are a fifth of the time that importing vLLM takes
_release = tuple(map(int, re.findall(r"\d+", metadata.version("vllm"))[:2]))
_parts = ["v0_5"] if _release == (0, 5) else ["later"] if _release < (0, 35) else ["later", "quantization"]
for _part in _parts:
    for _target, _function in import_module(f".{_part}", __name__).HOOKS.items():
        wrapt.register_post_import_hook(_function, f"vllm.{_target}")

# On a processor with AMX or AVX-512 BF16, vLLM would pack weights for kernels that only its CPU build has.
_absent = dict.fromkeys(("_is_amx_tile_supported", "_is_avx512_bf16_supported"), lambda: False)
wrapt.register_post_import_hook(lambda cpu: vars(cpu).update(_absent), "torch.cpu")
