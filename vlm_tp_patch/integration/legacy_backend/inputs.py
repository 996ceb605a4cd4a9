"""Turns prompts and images into model inputs, using the model's own processor.

Nothing is predicted. Each image goes through the processor beside its placeholder, and what comes
out takes the placeholder's place in the prompt.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import ContextVar
from functools import cached_property
from typing import Any, NamedTuple

import torch
from PIL import Image
from transformers import BatchFeature
from vllm.multimodal.hasher import MultiModalHasher
from vllm.multimodal.inputs import MultiModalFieldConfig, MultiModalKwargs, PlaceholderRange
from vllm.multimodal.parse import ImageProcessorItems
from vllm.multimodal.processing import BaseMultiModalProcessor, BaseProcessingInfo
from vllm.multimodal.profiling import BaseDummyInputsBuilder

from .support import image_token_id, refusal

TOKEN_COUNT = "image_token_count"
# vLLM's chat front end asks the model's class for its placeholder, and passes no config. Just before, in the same
# call, it makes that model's processor, which leaves the answer here.
IMAGE_TOKEN: ContextVar[str | None] = ContextVar("image_token", default=None)
# Tiling processors give the most tokens at one of these aspect ratios.
CANDIDATE_SIZES = [
    (4096, 4096),
    *(s for k in (2, 3, 4, 6, 12) for s in ((4096, 4096 // k), (4096 // k, 4096))),
    (4096, 3072),
]


class Expansion(NamedTuple):
    ids: list[int]
    embedded: list[bool]  # which of them are filled from the image
    tensors: dict[str, torch.Tensor]


class Placeholder(PlaceholderRange):
    def get_num_embeds(self) -> int:
        """Count every token: vLLM budgets by this but charges the length, so a larger image would wait for ever."""
        return int(self.length)


class Info(BaseProcessingInfo):
    def __init__(self, ctx: Any) -> None:
        super().__init__(ctx)
        self.token_id = image_token_id(self.get_hf_config())
        self.token = str(self.get_tokenizer().convert_ids_to_tokens(self.token_id))
        IMAGE_TOKEN.set(self.token)

    def get_supported_mm_limits(self) -> Mapping[str, int | None]:
        return {"image": None}

    def expand(self, image: Any, options: Mapping[str, Any]) -> Expansion:
        output = self._process(self.token, [image], {**options, "add_special_tokens": False})
        ids = output["input_ids"][0].tolist()
        embedded = [token == self.token_id for token in ids]
        if not any(embedded):
            raise ValueError(f"the processor gave no {self.token} tokens for an image")
        tensors = {k: torch.as_tensor(v) for k, v in output.items() if k not in ("input_ids", "attention_mask")}
        return Expansion(ids, embedded, {**tensors, TOKEN_COUNT: torch.tensor(sum(embedded))})

    def splice(self, prompt: list[int], expansions: list[Expansion]) -> tuple[list[int], list[int]]:
        """Return the prompt with its placeholders expanded, and where each expansion starts."""
        if prompt.count(self.token_id) != len(expansions):
            raise ValueError(
                f"the prompt has {prompt.count(self.token_id)} {self.token} placeholders for {len(expansions)} images"
            )
        ids: list[int] = []
        starts: list[int] = []
        for token in prompt:
            if token == self.token_id:
                starts.append(len(ids))
                ids += expansions[len(starts) - 1].ids
            else:
                ids.append(token)
        return ids, starts

    def _check_splicing(self) -> None:
        """Refuse a processor whose own token ids for a prompt are not those that splicing gives."""
        images = [Image.new("RGB", size) for size in ((640, 480), (300, 700))]
        text = f"One {self.token}\nand two {self.token} images."
        wanted = self._process(text, images, {})["input_ids"][0].tolist()
        prompt = self.get_hf_processor().tokenizer.encode(text)
        if self.splice(prompt, [self.expand(image, {}) for image in images])[0] != wanted:
            raise refusal(self.get_hf_config(), "its processor changes the prompt beyond the image placeholders")

    @cached_property
    def size_with_most_tokens(self) -> tuple[int, int]:
        self._check_splicing()  # vLLM asks for dummy inputs at start-up
        return max(CANDIDATE_SIZES, key=lambda size: len(self.expand(Image.new("RGB", size), {}).ids))

    def _process(self, text: str, images: list[Any], options: Mapping[str, Any]) -> Any:
        return self.ctx.call_hf_processor(self.get_hf_processor(), {"text": text, "images": images}, options)


class DummyInputs(BaseDummyInputsBuilder):
    def get_dummy_text(self, mm_counts: Mapping[str, int]) -> str:
        return str(self.info.token * mm_counts.get("image", 0))

    def get_dummy_mm_data(self, seq_len: int, mm_counts: Mapping[str, int]) -> dict[str, Any]:
        return {"image": [Image.new("RGB", self.info.size_with_most_tokens)] * mm_counts.get("image", 0)}


class Processor(BaseMultiModalProcessor):
    def _get_mm_fields_config(self, hf_inputs: Any, hf_processor_mm_kwargs: Any) -> dict[str, Any]:
        return dict.fromkeys(hf_inputs, MultiModalFieldConfig.batched("image"))

    def _get_prompt_updates(self, *args: Any, **kwargs: Any) -> list[Any]:
        return []  # `apply` expands the placeholders

    def apply(
        self,
        prompt: str | list[int],
        mm_data: Any,
        hf_processor_mm_kwargs: Mapping[str, Any],
        tokenization_kwargs: Mapping[str, Any] | None = None,
        return_mm_hashes: bool = False,
    ) -> dict[str, Any]:
        info, items = self.info, self._to_mm_items(mm_data)
        if "image" in items and not isinstance(items["image"], ImageProcessorItems):
            raise ValueError("precomputed image embeddings need vLLM 0.10 or newer on the Transformers backend")
        images = items["image"].get_all() if "image" in items else []
        expansions = [info.expand(image, hf_processor_mm_kwargs) for image in images]
        tokenizer = info.get_hf_processor().tokenizer
        tokens = tokenizer.encode(prompt, **(tokenization_kwargs or {})) if isinstance(prompt, str) else list(prompt)
        ids, starts = info.splice(tokens, expansions)

        fields = BatchFeature(
            {name: [e.tensors[name] for e in expansions] for name in expansions[0].tensors} if images else {}
        )
        hashes = [
            MultiModalHasher.hash_kwargs(model_id=info.model_id, image=image, **hf_processor_mm_kwargs)
            for image in (images if return_mm_hashes else ())
        ]
        ranges = [Placeholder(at, len(e.ids), torch.tensor(e.embedded)) for at, e in zip(starts, expansions)]
        return {
            "type": "multimodal",
            "prompt": prompt if isinstance(prompt, str) else tokenizer.decode(tokens),
            "prompt_token_ids": ids,
            "mm_kwargs": MultiModalKwargs.from_hf_inputs(fields, self._get_mm_fields_config(fields, {})),
            "mm_hashes": ({"image": hashes} if images else {}) if return_mm_hashes else None,
            "mm_placeholders": {"image": ranges} if images else {},
        }
