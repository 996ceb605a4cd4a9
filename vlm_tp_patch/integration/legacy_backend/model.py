"""A Hugging Face VLM as a vLLM model: its own vision side, in front of the stock text backend."""

from __future__ import annotations

import copy
import inspect
import re
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import AutoModel
from vllm.model_executor.model_loader.weight_utils import default_weight_loader
from vllm.model_executor.models.interfaces import SupportsMultiModal
from vllm.model_executor.models.transformers import TransformersForCausalLM
from vllm.multimodal import MULTIMODAL_REGISTRY

from ...encoder.batch import ItemBatch
from ...encoder.inspect import discover
from ..compat.config_view import VllmConfigView
from ..encoders import build, transformers_backend
from . import inputs, support

PATCH = "transformers-vlm"
Weights = Iterable[tuple[str, torch.Tensor]]


@MULTIMODAL_REGISTRY.register_processor(inputs.Processor, info=inputs.Info, dummy_inputs=inputs.DummyInputs)
class TransformersVisionLanguageModel(nn.Module, SupportsMultiModal):
    @classmethod
    def get_placeholder_str(cls, modality: str, i: int) -> str | None:
        """Return the image token, for chat templates that take plain strings. The processor exists by then."""
        return inputs.IMAGE_TOKEN.get()

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        self.config = hf_config = vllm_config.model_config.hf_config
        self.dtype, self.token_id = vllm_config.model_config.dtype, support.image_token_id(hf_config)
        self.vision_side, self.text_name = _vision_side(hf_config, self.dtype)

        config, names = VllmConfigView(vllm_config), discover.towers(self.vision_side)
        planned = None
        if not build.steps_aside(PATCH, config):
            planned = transformers_backend.plan(PATCH, config, self.vision_side, names)
        self.towers = planned.apply() if planned else []
        is_replicated = self.towers and self.towers[0].is_replicated
        self.strategies = (
            transformers_backend.image_strategies(self.towers[0], self.vision_side) if is_replicated else []
        )
        transformers_backend.materialize(self.vision_side)

        text = copy.deepcopy(hf_config.get_text_config())
        self.language_model = TransformersForCausalLM(
            vllm_config=vllm_config.with_hf_config(text, ["TransformersForCausalLM"])
        )

    def get_language_model(self) -> nn.Module:
        return self.language_model

    def get_multimodal_embeddings(self, **batch: Any) -> list[torch.Tensor]:
        if inputs.TOKEN_COUNT not in batch:
            return []
        columns = {name: [image for request in value for image in request] for name, value in batch.items()}
        images = [dict(zip(columns, values)) for values in zip(*columns.values())]
        costs = [int(image.pop(inputs.TOKEN_COUNT)) for image in images]

        def encode(items: Iterable[int]) -> list[torch.Tensor]:
            return [self._encode(images[i], costs[i]) for i in items]

        encode_all = partial(encode, range(len(images)))
        if not self.strategies or self.towers[0].needs_warm_up:
            return encode_all()
        items = ItemBatch("encoder", costs, encode, self.towers[0].device, encode_all)
        return self.towers[0].executor.execute(items, self.strategies)

    def _encode(self, tensors: dict[str, torch.Tensor], tokens: int) -> torch.Tensor:
        method = self.vision_side.get_image_features
        takes = inspect.signature(method).parameters
        open_ended = any(p.kind == p.VAR_KEYWORD for p in takes.values())
        given = {name: getattr(self.config, name) for name in takes if hasattr(self.config, name)}
        given.update({k: v.to(self.dtype if v.is_floating_point() else v.dtype, copy=True) for k, v in tensors.items()})
        features = method(**{name: value for name, value in given.items() if name in takes or open_ended})
        parts = [features] if isinstance(features, torch.Tensor) else features
        rows = torch.cat([part.reshape(-1, self.config.get_text_config().hidden_size) for part in parts])
        if len(rows) != tokens:
            raise ValueError(f"the tower gave {len(rows)} features for an image with {tokens} placeholder tokens")
        return rows

    def get_input_embeddings(self, input_ids: torch.Tensor, multimodal_embeddings: Any = None) -> torch.Tensor:
        embeds = self.language_model.model.model.get_input_embeddings()(input_ids)
        if multimodal_embeddings is not None and len(multimodal_embeddings):
            embeds[input_ids == self.token_id] = torch.cat(list(multimodal_embeddings)).to(embeds.dtype)
        return embeds

    def forward(
        self,
        input_ids: torch.Tensor | None,
        positions: torch.Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: torch.Tensor | None = None,
        **batch: Any,
    ) -> torch.Tensor:
        if inputs_embeds is None and input_ids is not None:  # the V0 engine leaves the images to the model
            inputs_embeds = self.get_input_embeddings(input_ids, self.get_multimodal_embeddings(**batch))
        return self.language_model(None, positions, intermediate_tensors, inputs_embeds)

    def compute_logits(self, hidden_states: torch.Tensor, sampling_metadata: Any) -> torch.Tensor | None:
        return self.language_model.compute_logits(hidden_states, sampling_metadata)

    def load_weights(self, weights: Weights) -> set[str]:
        renames = getattr(support.generator_class(self.config), "_checkpoint_conversion_mapping", {})
        params, loaded = self.vision_side.state_dict(keep_vars=True), set()

        def text_weights() -> Iterator[tuple[str, torch.Tensor]]:
            for stored, tensor in weights:
                old = next((pattern for pattern in renames if re.search(pattern, stored)), None)
                name = (re.sub(old, renames[old], stored) if old else stored).removeprefix("model.")
                if name.startswith(f"{self.text_name}."):
                    yield "model" + name.removeprefix(self.text_name), tensor
                elif name.startswith("lm_head."):
                    yield name, tensor
                elif name in params:
                    getattr(params[name], "weight_loader", default_weight_loader)(params[name], tensor)
                    loaded.add(f"vision_side.{name}")
                elif not name.endswith("position_ids"):  # a buffer that old checkpoints hold
                    raise ValueError(f"the checkpoint has {stored}, which {self.config.model_type} has no place for")

        text = self.language_model.load_weights(text_weights())
        return loaded | {f"language_model.{name}" for name in text}


def _vision_side(config: Any, dtype: torch.dtype) -> tuple[Any, str]:
    """Build the Hugging Face model on meta parameters. Return it without its language model, and that one's name."""

    def to_meta(_: nn.Module, name: str, param: nn.Parameter) -> Any:
        return param if param.is_meta else nn.Parameter(param.to("meta", dtype), requires_grad=False)

    config = copy.deepcopy(config)
    for part in (config, config.vision_config, config.get_text_config()):
        part.torch_dtype = dtype
    with nn.modules.module.register_module_parameter_registration_hook(to_meta):  # buffers keep their values
        model = AutoModel.from_config(config, torch_dtype=dtype)
    embedding = model.get_input_embeddings()
    if type(embedding) is not nn.Embedding:
        raise support.refusal(config, f"its {type(embedding).__name__} does more than look tokens up")
    name = next(name for name, child in model.named_children() if any(m is embedding for m in child.modules()))
    setattr(model, name, None)
    return model, name
