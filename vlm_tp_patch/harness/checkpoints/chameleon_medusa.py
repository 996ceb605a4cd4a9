"""Chameleon, and a Llama with Medusa heads."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from ..images import pattern
from .common import TEXT, llama, roughen, save, tokenizer, wrap_tokenizer

# Old vLLM releases hard-code these ids, 512 pixels and 1024 tokens for an image.
MARKERS = {8196: "<eoss>", 8197: "<racm3:break>", 8710: "<reserved08706>", 8711: "<image>"}
VOCABULARY, CODES = 8832, 128
MEDUSA_HEADS = 3


def chameleon(folder: Path, dtype: str = "float32", **changes: Any) -> None:
    """Build a tokenizer whose words are w300, w301 and so on."""
    codes = ["IMGIMG" + "".join(chr(ord("A") + int(digit)) for digit in str(code)) + "Z" for code in range(CODES)]
    named = {**dict(enumerate(["<unk>", "<s>", "</s>", "<pad>", *codes])), **MARKERS}
    core = Tokenizer(models.WordLevel({named.get(i, f"w{i}"): i for i in range(VOCABULARY)}, unk_token="<unk>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.WhitespaceSplit(), decoders.WordPiece()
    markers = {"image_token": MARKERS[8711], "boi_token": MARKERS[8197], "eoi_token": MARKERS[8196]}
    words = wrap_tokenizer(
        core,
        extra_special_tokens=markers,
        sep_token=MARKERS[8710],
        additional_special_tokens=[MARKERS[i] for i in (8196, 8197, 8711)],
    )
    quantizer = {"embed_dim": 8, "num_embeddings": CODES, "latent_channels": 32, "base_channels": 32}
    quantizer.update(channel_multiplier=[1] * 5, num_res_blocks=1, attn_resolutions=[])  # type: ignore[call-overload]
    config = hf.ChameleonConfig(
        **{**TEXT, "vocab_size": VOCABULARY, **changes},
        vocabulary_map={name: i for i, name in named.items()},
        vq_config=quantizer,
    )
    model, pixels = roughen(hf.ChameleonForConditionalGeneration(config)), hf.ChameleonImageProcessor()
    with torch.no_grad():  # with random codes, every patch would get the same one
        vq = model.model.vqmodel
        latents = vq.quant_conv(vq.encoder(pixels(pattern(512, 512, 0), return_tensors="pt").pixel_values))
        vq.quantize.embedding.weight.copy_(latents[0].flatten(1).T[:: 1024 // CODES])
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    hf.ChameleonProcessor(pixels, words).save_pretrained(folder)


def medusa(folder: Path, token_map: bool = False) -> None:
    """Save the target model, with the draft in the subfolder `draft`."""
    target, width, vocabulary = llama(), TEXT["hidden_size"], TEXT["vocab_size"]
    target.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    kept = vocabulary // 2 if token_map else vocabulary
    parts = {"token_map": torch.randperm(vocabulary)[:kept]} if token_map else {}
    for head in range(MEDUSA_HEADS):
        parts[f"blocks.{head}.layers.0.weight"] = torch.randn(width, width) * 0.05
        parts[f"lm_heads.{head}.weight"] = target.lm_head.weight + torch.randn(vocabulary, width) * 0.02
    config = {"model_type": "medusa", "architectures": ["MedusaModel"], "hidden_size": width, "vocab_size": vocabulary}
    (folder / "draft").mkdir()
    sizes = {"num_heads": MEDUSA_HEADS, "num_hidden_layers": 1, "truncated_vocab_size": kept}
    save(folder / "draft", {**config, **sizes, "torch_dtype": "float32"}, parts)
