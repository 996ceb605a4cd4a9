"""Runs an encoder in vLLM's own CUDA graphs, as `cudagraph_mm_encoder` does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ...integration.compat.encoder_runner import BATCH, Item
from ...patching.edits import Edits


def are_supported(model: Any) -> bool:
    from vllm.model_executor.models import interfaces

    supports = getattr(interfaces, "supports_encoder_cudagraph", None)
    return bool(torch.cuda.is_available() and supports and supports(model))


class StockGraphs:
    def __init__(self, config: Any, model: Any, device: torch.device) -> None:
        from vllm.v1.worker.encoder_cudagraph import EncoderCudaGraphManager

        self.model, self.device = model, device
        self.manager = EncoderCudaGraphManager(config, device, config.model_config.dtype, model)

    def capture(self, calls: Sequence[list[Item]]) -> None:
        """Capture those of vLLM's default token budgets that `calls` would replay."""
        from vllm.distributed.parallel_state import graph_capture

        with Edits() as edits:
            edits.set(self.manager, "path_token_budgets", self.budgets_of(calls))
            with graph_capture(self.device):
                self.manager.capture(torch.cuda.graph_pool_handle())
                torch.cuda.synchronize()

    def budgets_of(self, calls: Sequence[list[Item]]) -> dict[str, list[int]]:
        """Run `calls` eagerly, and return for each of the encoder's paths the budgets that vLLM looked for."""
        found: dict[str, set[int]] = {path: set() for path in self.manager.path_token_budgets}
        with Edits() as edits:
            edits.set(self.manager, "_run_budget_graph", lambda _, budget, path, **__: found[path].add(budget))
            for items in calls:
                self.encode(items)
        return {path: sorted(budgets) for path, budgets in found.items()}

    def encode(self, items: list[Item]) -> list[torch.Tensor]:
        from vllm.multimodal import utils

        outputs: list[torch.Tensor] = []
        for modality, _, inputs in getattr(utils, BATCH)(items, device=self.device):
            is_supported = self.manager.supports_modality(modality)
            outputs += self.manager.execute(inputs) if is_supported else self.model.embed_multimodal(**inputs)
        return outputs

    def replays(self, items: list[Item]) -> bool:
        """Return whether `items` run in a graph. A batch above the largest budget does not."""
        before = self.manager.graph_hits
        self.encode(items)
        return bool(self.manager.graph_hits > before)
