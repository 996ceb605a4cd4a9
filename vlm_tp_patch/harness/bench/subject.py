"""The tower that is timed, and its inputs."""

from __future__ import annotations

import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Optional

import torch

from ...distributed.sync import cause
from ...settings import nearest

Size = Optional[tuple[int, int]]  # width and height in pixels; None is the tower's default
PACKED_SIZE = 1280, 960  # for a tower that has none


class Load(NamedTuple):
    items: int
    size: Size = None


@dataclass
class Subject:
    name: str  # a timm model, or a Hugging Face model with a vision tower
    dtype: str
    device: str

    @property
    def is_timm(self) -> bool:
        import timm

        return timm.is_model(self.name)

    @property
    def method(self) -> str:
        """The name of the tower's method that vLLM calls."""
        return "forward_features" if self.is_timm else "forward"

    def check(self, loads: Sequence[Load]) -> None:
        """Raise ValueError, with the cause, unless the tower can be built and given such loads."""
        try:
            model = self.build()
            needed = [p.name for p in inspect.signature(model.forward).parameters.values() if _is_required(p)]
            if set(needed[1:]) - {"grid_thw"}:
                raise ValueError(f"its tower needs {', '.join(needed[1:])} beside the pixels")
            for load in loads:
                self.inputs(model, load)
        except Exception as error:
            reason = (str(error) if type(error) is ValueError else cause(error)).partition("\n")[0]
            raise ValueError(f"{self.name} can't be timed: {reason}") from error

    def _config(self) -> Any:
        import timm
        from transformers import AutoConfig

        try:
            config = AutoConfig.from_pretrained(self.name, trust_remote_code=False)
        except OSError:
            like = "" if "/" in self.name else f" Did you mean {nearest(self.name, timm.list_models())}?"
            raise ValueError(
                f"timm has no such model, and no folder or hub repository gave a config.json.{like}"
            ) from None
        except ValueError:
            raise ValueError(
                "transformers does not implement it. Give its tower's timm name, or use --requests"
            ) from None
        if not hasattr(config, "vision_config") and not hasattr(config, "image_size"):
            raise ValueError("it has no vision tower")
        return config

    def build(self) -> Any:
        """Build the tower with random weights."""
        with torch.device(self.device):
            if self.is_timm:
                import timm

                dynamic = {"dynamic_img_size": True, "dynamic_img_pad": True} if self.name.startswith("vit_") else {}
                model = timm.create_model(self.name, num_classes=0, **dynamic)
            else:
                from transformers import AutoModel

                config = self._config()
                model = _tower_class(config, AutoModel)(getattr(config, "vision_config", config))
        return model.to(getattr(torch, self.dtype)).eval()

    def inputs(self, model: Any, load: Load) -> tuple[torch.Tensor, ...]:
        options: dict[str, Any] = {"dtype": getattr(torch, self.dtype), "device": self.device}
        if "grid_thw" in inspect.signature(type(model).forward).parameters:
            config, (width, height) = model.config, load.size or PACKED_SIZE
            merge = config.spatial_merge_size
            grid = 1, *(max(1, round(side / config.patch_size / merge)) * merge for side in (height, width))
            patch = 3 * config.temporal_patch_size * config.patch_size**2
            patches = torch.randn(load.items * math.prod(grid), patch, **options)
            return patches, torch.tensor([grid] * load.items, device=self.device)
        side = model.pretrained_cfg["input_size"][-1] if self.is_timm else model.config.image_size
        default = (side, side) if isinstance(side, int) else (side[1], side[0])
        width, height = load.size or default
        if (width, height) != default and not getattr(model, "dynamic_img_size", False):
            raise ValueError(f"it takes images of {default[0]}x{default[1]} only, so leave out --size")
        return (torch.randn(load.items, 3, height, width, **options),)


def _is_required(parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty and parameter.kind == parameter.POSITIONAL_OR_KEYWORD


def _tower_class(config: Any, auto: Any) -> Any:
    """Return the tower's constructor. AutoModel does not know every tower, so it is looked for in the full model."""
    from ...encoder.inspect import discover

    if not hasattr(config, "vision_config"):
        return auto.from_config
    with torch.device("meta"):
        model = auto.from_config(config)
    names = discover.towers(model)
    return type(model.get_submodule(names[0]))._from_config if names else auto.from_config  # type: ignore[attr-defined]
