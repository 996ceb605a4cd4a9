"""Medusa's draft model on its own, outside an engine."""

import contextlib
from types import SimpleNamespace

import torch
import torch.distributed as dist
from safetensors.torch import load_file

from vlm_tp_patch.harness import model_level


def two_rows():
    return torch.ones(2, 256), SimpleNamespace(selected_token_indices=torch.arange(2), seq_groups=[])


@contextlib.contextmanager
def draft_model(args):
    """Medusa itself on every rank, as the V1 engine runs it."""
    import vllm.config
    from vllm.model_executor.model_loader import get_model
    from vllm.transformers_utils.configs import MedusaConfig

    if "speculative_config" in args:
        with model_level.loaded(args):
            config = vllm.config.get_current_vllm_config()
            yield get_model(vllm_config=config, model_config=config.speculative_config.draft_model_config)
    else:
        MedusaConfig.num_key_value_heads = MedusaConfig.num_attention_heads = 2
        options = {"dtype": "float32", "skip_tokenizer_init": True, "max_model_len": 256}
        with model_level.loaded({"model": args["speculative_model"], **options}) as model:
            yield model


def medusa_heads(args):
    with draft_model(args) as model:
        hidden, metadata = two_rows()
        logits = model.compute_logits(model(hidden), metadata)
        samples = model.sample(logits, metadata) if dist.get_rank() else None
        return [head.argmax(-1).tolist() for head in logits], samples


def wanted_medusa_tokens(args):
    """What `medusa_heads` should give, from the checkpoint alone."""
    weights, wanted = load_file(args["model"] + "/draft/model.safetensors"), []
    for head in range(3):
        hidden = torch.ones(2, 256)
        hidden = hidden + torch.nn.functional.silu(hidden @ weights[f"blocks.{head}.layers.0.weight"].T)
        kept = weights.get("token_map", torch.arange(384))
        wanted.append(kept[(hidden @ weights[f"lm_heads.{head}.weight"][kept].T).argmax(-1)].tolist())
    return wanted
