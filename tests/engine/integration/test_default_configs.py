"""Every architecture that has a default config gets an engine config with the shim wherever it does on stock.

The configs have their real sizes, since a small one may lose what is special about it.
"""

import contextlib
import json
import os
import tempfile
from collections import defaultdict
from pathlib import Path

import pytest

import vlm_tp_patch
from vlm_tp_patch.harness import process, runners

SIZES = (1, 2, 8)


def _default_configs():
    """By architecture, from Transformers' auto classes and from the config classes that vLLM brings."""
    import transformers as hf
    from transformers.models.auto import modeling_auto
    from vllm.model_executor.models import ModelRegistry
    from vllm.transformers_utils.config import _CONFIG_REGISTRY

    classes = {**{kind: hf.CONFIG_MAPPING[kind] for kind in hf.CONFIG_MAPPING}}
    classes.update({kind: _CONFIG_REGISTRY[kind] for kind in _CONFIG_REGISTRY})
    by_stem = {own.__name__.removesuffix("Config").lower(): kind for kind, own in classes.items()}
    kinds = defaultdict(list)
    for table in (value for name, value in vars(modeling_auto).items() if name.endswith("_MAPPING_NAMES")):
        for kind, names in table.items():
            for name in [names] if isinstance(names, str) else names:
                kinds[name].append(kind)
    for name in ModelRegistry.get_supported_archs():
        stem = name.partition("For")[0].removesuffix("Model").lower()
        for kind in filter(None, [*kinds[name], by_stem.get(stem)]):
            with contextlib.suppress(Exception):  # it has no defaults
                yield name, {**json.loads(classes[kind]().to_json_string(use_diff=False)), "architectures": [name]}
                break


def _error(folder, size):
    args = {"model": str(folder), "skip_tokenizer_init": True, "load_format": "dummy", "tensor_parallel_size": size}
    try:
        runners.engine_config(args)
    except Exception as error:
        return f"{type(error).__name__}: {error}"[:300]
    return None


def _sweep():
    """Return how many architectures get a config, and the errors that stock does not have."""
    failed, served = {}, set()
    for name, config in _default_configs():
        folder = Path(tempfile.mkdtemp())
        (folder / "config.json").write_text(json.dumps(config))
        for size in SIZES:
            if error := _error(folder, size):
                failed[name, size] = folder, error
            else:
                served.add(name)
    vlm_tp_patch.uninstall()
    os.environ["VLM_TP_PATCH"] = "0"
    return served, {key: error for key, (folder, error) in failed.items() if not _error(folder, key[1])}


@pytest.mark.slow
def test_no_architecture_loses_its_engine_config():
    """Strict, so that an error which would only roll a patch back counts too."""
    env = {"VLM_TP_PATCH_STRICT": "1", "HF_HUB_OFFLINE": "1", "VLLM_LOGGING_LEVEL": "ERROR"}
    served, lost = process.call(_sweep, env=env).value
    print(len(served), "architectures")
    assert not lost
    assert len(served) > 200 and {"Gemma4ForCausalLM", "Qwen3VLForConditionalGeneration"} <= served
