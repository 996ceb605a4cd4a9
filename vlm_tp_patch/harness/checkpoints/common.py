"""The parts that the tiny checkpoints have in common."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from ..environment import release

IMAGE_TOKEN_ID = 4
TEXT: dict[str, Any] = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "vocab_size": 384,
    "max_position_embeddings": 4096,
    "initializer_range": 0.08,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 3,
}
CHAT_TEMPLATE = (
    "{% for message in messages %}{% if message['content'] is string %}{{ message['content'] }}{% else %}"
    "{% for part in message['content'] %}{{ part['text'] if part['type'] == 'text' else 'IMAGE' }}{% endfor %}"
    "{% endif %}{% endfor %}"
)


def tokenizer(special: Sequence[str] = ("<image>",), **named: str) -> Any:
    """Build a byte-level tokenizer. `special` get the ids from 4 on, and `named` become attributes."""
    reserved = ["<unk>", "<s>", "</s>", "<pad>", *special]
    vocabulary = {token: i for i, token in enumerate([*reserved, *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    core = Tokenizer(models.BPE(vocabulary, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(reserved)
    return wrap_tokenizer(
        core,
        chat_template=CHAT_TEMPLATE.replace("IMAGE", special[0]),
        **({"extra_special_tokens": named} if named else {}),
    )


def wrap_tokenizer(core: Any, **options: Any) -> Any:
    kind = transformers.PreTrainedTokenizerFast
    if release("transformers") < (5,):  # there, some processors take Llama's class only
        kind, options = transformers.LlamaTokenizerFast, {**options, "add_bos_token": False, "legacy": False}
    roles = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}
    return kind(tokenizer_object=core, model_input_names=["input_ids", "attention_mask"], **roles, **options)


def roughen(model: Any) -> Any:
    """Randomize the weights. Fresh norms are all ones and fresh biases all zeros, which would hide a wrong shard."""
    with torch.no_grad():
        for name, param in model.named_parameters():
            if param.dim() == 1 or "norm" in name:
                param.add_(torch.randn_like(param) * 0.2)
            elif param.dim() in (2, 4) and "embed_tokens" not in name and "lm_head" not in name:
                param.normal_(0, param[0].numel() ** -0.5)
            elif param.dim() == 3 and (".experts." in name or ".conv1d." in name):
                param.normal_(0, param.shape[2] ** -0.5)
    return model.eval()


def save(folder: Path, config: dict[str, Any], parts: dict[str, Any]) -> None:
    """Write a checkpoint. `parts` maps a name to a tensor, or a prefix to a module."""
    tensors = {}
    for name, part in parts.items():
        found = (
            {name + key: t for key, t in part.state_dict().items()}
            if isinstance(part, torch.nn.Module)
            else {name: part}
        )
        tensors.update({key: tensor.detach().clone().contiguous() for key, tensor in found.items()})
    save_file(tensors, str(folder / "model.safetensors"), {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))


def llama(**changes: Any) -> Any:
    return roughen(transformers.LlamaForCausalLM(transformers.LlamaConfig(**{**TEXT, **changes})))
