"""One rank's encoder runner, as a GPU worker has it."""

import torch

from vlm_tp_patch.harness import runners
from vlm_tp_patch.telemetry import events
from vlm_tp_patch.telemetry.records import CallRecord


class Encoder:
    """With four images, and four videos if the model takes them."""

    def __init__(self, model, args):
        from architectures import media
        from vllm.v1.worker.gpu.mm.encoder_cache import EncoderCache
        from vllm.v1.worker.gpu.mm.encoder_runner import EncoderRunner

        self.model, self.args, self.records = model, args, []
        self.runner = EncoderRunner(model, 64, 64, EncoderCache(), torch.float32, torch.device("cpu"))
        calls, _ = media.calls(runners.engine_config(args).model_config, is_heavy=False)
        self.images, self.videos = calls["several images"], calls.get("several videos", [])
        events.readers["test"] = self.records.append

    def profile(self):
        self.runner.execute_mm_encoder(2 * self.images + 2 * self.videos)

    def step(self, items):
        """Return the features of `items`, and how the call was divided."""
        from architectures.encode import step

        self.records.clear()
        return step(self.runner, items), [record.split for record in self.records if isinstance(record, CallRecord)]
