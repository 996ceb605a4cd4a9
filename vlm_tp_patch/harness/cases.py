"""The built-in cases: a tiny model, what to ask it, and what its answers are held against."""

from __future__ import annotations

import importlib
import json
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..patching.modules import source_path, target_of
from ..patching.registry import registry
from . import environment, process
from .answers import Prompt
from .images import pattern
from .media import sound, video

TOWER_MODES = ("data", "weights")
NATIVE_TOWER_MODES = ("data", "auto")
QWEN_IMAGE, QWEN_VIDEO = (f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video"))
QWEN_AUDIO = "<|audio_bos|><|AUDIO|><|audio_eos|>"
KV_CACHE_MB = "64"  # on the stand-in: 8 sequences of 2048 tokens, at 4 KB each
SMALL_SIGLIP = {"embed_dim": 48, "depth": 3, "num_heads": 3, "mlp_ratio": 2.25}


@dataclass(frozen=True)
class Case:
    name: str
    patches: tuple[str, ...]  # it applies if the first one's target exists
    builder: str  # "module:function" in checkpoints/
    options: dict[str, Any] = field(default_factory=dict)
    modes: tuple[str, ...] = ("auto",)
    reference: str = "Hugging Face"
    timm: dict[str, Any] = field(default_factory=dict)
    since: tuple[int, ...] = ()

    @property
    def family(self) -> str:
        return self.builder.partition(":")[2]

    @property
    def has_tower(self) -> bool:
        return "data" in self.modes

    @property
    def is_native(self) -> bool:
        """Whether vLLM implements the tower."""
        return self.patches[0] == "own-towers"

    @property
    def stock_modes(self) -> tuple[str, ...]:
        """The modes in which the shim leaves the tower alone. By version: asking would import vLLM here."""
        if not self.is_native:
            return ()
        return ("weights",) if environment.release() >= (0, 19) else ("weights", *self.modes)

    @property
    def on_backend(self) -> bool:
        return self.patches[0].startswith("transformers")

    @property
    def on_backport(self) -> bool:
        """Whether the shim serves this model, not only splits it. By version: asking would import vLLM here."""
        return self.on_backend and environment.release() < (0, 10)

    @property
    def in_engine(self) -> bool:
        return self.family != "minicpm_v"

    def obstacle(self) -> str | None:
        """Return why the case does not apply to the installed packages, if it does not."""
        patch, release = registry.patches[self.patches[0]], environment.release()
        if self.is_native and release < self.since:
            return f"it needs vLLM {'.'.join(map(str, self.since))}"
        if target_of(patch) is None or release < self.since:
            return patch.absent
        if self.timm and source_path("timm") is None:
            return "timm is not installed"
        if self.on_backend and environment.release("transformers") < (4, 53):
            return "it needs transformers 4.53"
        if self.family == "gemma3" and self.on_backport:
            return "its image tokens need bidirectional attention"
        return None

    @property
    def env(self) -> dict[str, str]:
        return {
            "VLM_TP_HARNESS_TINY": json.dumps(self.timm),
            "VLM_TP_HARNESS_KV_MB": KV_CACHE_MB,
            "HF_HUB_OFFLINE": "1",
        }

    def checkpoint(self) -> str:
        folder = environment.checkpoints() / self.name
        if not folder.exists():
            process.call(_build, self.builder, folder, self.options, env=self.env)
        return str(folder)

    def engine_args(self) -> dict[str, Any]:
        folder, release = self.checkpoint(), environment.release()
        args: dict[str, Any] = {"model": folder, "dtype": "float32", "max_model_len": 2048, "max_num_seqs": 8}
        if self.family == "medusa":
            draft = f"{folder}/draft"
            if release < (0, 8):
                return {**args, "speculative_model": draft, "num_speculative_tokens": 3, "use_v2_block_manager": True,
                        "disable_logprobs_during_spec_decoding": False}  # fmt: skip
            engine = {"method": "medusa"} if release >= (0, 10) else {"disable_logprobs": False}  # V1 or V0
            return {**args, "speculative_config": {"model": draft, "num_speculative_tokens": 3, **engine}}
        if self.is_native:
            video = {"video": 0} if release >= (0, 12) else {}
            limits = {modality: len(items) for prompt in self.prompts() for modality, items in prompt.media().items()}
            return {**args, "max_num_seqs": 2, "limit_mm_per_prompt": {**video, **limits}, "model_impl": "vllm"}
        if release >= (0, 5, 5):
            video = {"video": 0} if release >= (0, 12) and self.on_backend else {}
            args["limit_mm_per_prompt"] = {"image": max(len(p.images) for p in self.prompts()), **video}
        return {**args, "model_impl": "transformers"} if self.on_backend else args

    def prompts(self) -> list[Prompt]:
        """Return prompts with text alone, one image, and several of different sizes. They run as one batch."""
        if self.is_native:
            return _native_prompts(self.family)
        if self.family == "medusa":
            return [Prompt("Once upon a time"), Prompt("1, 2, 3,")]
        if self.family == "chameleon":
            return [Prompt("<s> w300 w4000 w8800 w512"), Prompt("<s> w777 <image> w301", [pattern(512, 512, 0)])]
        wide, tall, small = pattern(700, 380, 1), pattern(400, 760, 2), pattern(60, 45, 3)
        if self.family == "openvla":
            return [Prompt("Wait."), *(Prompt("<s>Pick it up.", [image]) for image in (wide, tall, small))]
        return [
            Prompt("Once upon a time"),
            Prompt("<image>What is this?", [wide]),
            Prompt("<image>What is this?", [tall]),
            Prompt("Compare <image> with <image>.", [small, pattern(500, 480, 4)]),
        ]


def _native_prompts(family: str) -> list[Prompt]:
    """Return prompts that run two at a time.

    The largest come first: the default mode runs no call data-parallel that is larger than one it has seen.
    """
    if family == "qwen2_audio":
        lengths = [(3, 2, 3), (2, 3, 2), (1,), (2, 1, 1.5)]
        return [
            Prompt(QWEN_AUDIO * len(clips) + "Who speaks?", audios=[sound(s, 3 * at + n) for n, s in enumerate(clips)])
            for at, clips in enumerate(lengths)
        ]
    wide, tall, small = (224, 140), (140, 224), (60, 45)
    placeholder, sizes = (
        QWEN_IMAGE if "qwen" in family else "<image>",
        [(wide, tall, wide), (tall, wide, tall), (wide,), (small, tall, small)],
    )
    prompts = [
        Prompt(
            placeholder * len(images) + "What is this?", [pattern(*size, 3 * at + n) for n, size in enumerate(images)]
        )
        for at, images in enumerate(sizes)
    ]
    if family == "qwen3_vl":
        for at, prompt in enumerate(prompts):
            prompt.text += QWEN_VIDEO * 2
            prompt.videos = [video(96, 64, 6 if at < 2 else 4, at), video(64, 96, 4, 10 + at)]
    return prompts


def _build(builder: str, folder: Path, options: dict[str, Any]) -> None:
    import torch

    module, _, function = builder.partition(":")
    build = getattr(importlib.import_module(f"{__package__}.checkpoints.{module}"), function)
    folder.parent.mkdir(parents=True, exist_ok=True)
    partial = Path(tempfile.mkdtemp(dir=folder.parent))
    torch.manual_seed(0)
    build(partial, **options)
    try:
        partial.rename(folder)
    except OSError:
        if not folder.exists():  # else another process has just built the same
            raise


def _timm(name: str, builder: str, timm: dict[str, Any], *patches: str, **rest: Any) -> Case:
    return Case(name, (name, *patches), f"timm_models:{builder}", {}, TOWER_MODES, "stock TP=1", timm, **rest)


def _backend(name: str, builder: str, **options: Any) -> Case:
    patches = ("transformers-towers", "transformers-vlm", "transformers-vlm-class")
    return Case(name, patches, f"transformers_models:{builder}", options, TOWER_MODES)


def _native(name: str, builder: str, since: tuple[int, ...] = (0, 35)) -> Case:
    return Case(name, ("own-towers",), f"own_models:{builder}", {}, NATIVE_TOWER_MODES, "stock TP=1", since=since)


def _chameleon(name: str, *patches: str, **options: Any) -> Case:
    return Case(name, ("chameleon-norm-loader", "chameleon-logits", *patches), "chameleon_medusa:chameleon", options)


def _medusa(name: str, *patches: str, **options: Any) -> Case:
    return Case(name, ("medusa-logits", "medusa-draft-tp", *patches), "chameleon_medusa:medusa", options)


CASES = {
    case.name: case
    for case in (
        _timm("deepseek-vl2", "deepseek_vl2", SMALL_SIGLIP),
        _timm("minicpm-v", "minicpm_v", SMALL_SIGLIP, "minicpm-v-start", since=(0, 5, 4)),
        _timm("openvla", "openvla", {"depth": 2, "mlp_ratio": 0.25}),  # vLLM fixes the towers' widths
        _backend("llava-3-heads", "llava", heads=3),
        _backend("llava-onevision", "llava_onevision"),
        _backend("gemma3", "gemma3"),
        _backend("internvl", "internvl"),
        _backend("pixtral", "pixtral"),
        _chameleon("chameleon"),
        _chameleon("chameleon-30b", "chameleon-swin-norm", swin_norm=True, num_key_value_heads=2),
        _chameleon("chameleon-1-kv-head", num_key_value_heads=1),
        _chameleon("chameleon-dtype", "chameleon-image-dtype", dtype="bfloat16"),
        _medusa("medusa"),
        _medusa("medusa-token-map", "medusa-token-map", "medusa-head-size", token_map=True),
        _native("own-llava", "llava", since=(0, 8, 5)),
        _native("own-qwen2.5-vl", "qwen2_5_vl"),
        _native("own-qwen3-vl", "qwen3_vl"),
        _native("own-qwen3-vl-moe", "qwen3_vl_moe", since=(0, 36)),
        _native("own-qwen3.5", "qwen3_5", since=(0, 36)),
        _native("own-gemma3", "gemma3"),
        _native("own-internvl", "internvl"),
        _native("own-qwen2-audio", "qwen2_audio"),
    )
}
