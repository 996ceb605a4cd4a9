"""A native tower's replica in a compiled engine over NCCL, in bfloat16: its graphs, its tiles, and stale weights."""

import pytest
import torch
from architectures.run import always_run_data_parallel
from native_models import qwen2_5
from qwen import PLACEHOLDER
from test_native_towers_gpu import COMPILED, counting_replays, started
from test_nccl import calls_in, free_port, over_nccl, recorded
from towers import error

from vlm_tp_patch.harness import Prompt, runners
from vlm_tp_patch.harness.bench.native import items_of
from vlm_tp_patch.harness.bench.subject import Load
from vlm_tp_patch.harness.cases import CASES
from vlm_tp_patch.harness.images import pattern
from vlm_tp_patch.integration.compat import sample
from vlm_tp_patch.integration.encoders.native.encoder import native_encoder_of, replica_of
from vlm_tp_patch.telemetry import records

pytestmark = pytest.mark.gpu


class Engine:
    def __init__(self, args, port, **changes):
        always_run_data_parallel()
        self.published, self.replays = recorded(), counting_replays()
        self.llm = started(args, port, **changes)
        [self.model] = self.llm.apply_model(lambda model: model)

    def encode(self, items):
        return sample.encode(self.model, items, torch.device("cuda", 0))

    @torch.inference_mode()
    def step(self, load):
        """Return the last call's split and this rank's items, whether graphs ran, and whether it matches stock's."""
        items = items_of(self.llm.llm_engine.vllm_config, load)
        self.replays.clear()
        got = native_encoder_of(self.model).execute(items, self.encode, torch.device("cuda", 0))
        (split, _, local_items), has_graphs = calls_in(self.published)[-1], bool(self.replays)
        return (
            split,
            local_items,
            has_graphs,
            error(torch.cat(got).float(), torch.cat(self.encode(items)).float()) < 0.03,
        )

    def fallbacks(self):
        return [record.describe() for record in self.published if isinstance(record, records.Fallback)]


def _through_a_write_and_sleep(args, port):
    engine, two = Engine(args, port, **COMPILED, enable_sleep_mode=True), Load(2, (200, 150))
    steps = [engine.step(two), engine.step(two)]
    if torch.distributed.get_rank():
        weight = engine.model.visual.merger.mlp[2].weight
        weight.data.copy_(weight.flip(0))
    steps += [engine.step(two), engine.step(two)]
    engine.llm.sleep(1)
    is_held = bool(replica_of(engine.model).weights.tensors)
    engine.llm.wake_up()
    steps.append(engine.step(two))
    [answer] = runners.ask(engine.llm, [Prompt(PLACEHOLDER * 2, [pattern(120, 90, seed) for seed in range(2)])])
    return steps, is_held, engine.fallbacks(), bool(answer.token_ids)


def test_the_replica_replays_graphs_and_follows_a_write_and_sleep():
    for steps, is_held, fallbacks, has_answered in over_nccl(2, _through_a_write_and_sleep, qwen2_5(), free_port()):
        assert steps == [("items", 1, True, True)] * 4 + [("items", 1, False, True)], fallbacks
        assert has_answered and not is_held and len(fallbacks) == 1 and "have been freed" in fallbacks[0]


def _one_tiled_image(args, port):
    engine = Engine(args, port, dtype="bfloat16")
    return [engine.step(Load(1, (224, 224))) for _ in range(2)][-1], engine.fallbacks()


@pytest.mark.parametrize("mode", ["auto", "data"])
def test_the_tiles_of_one_image_are_data_parallel(mode):
    job = _one_tiled_image, CASES["own-internvl"].engine_args(), free_port()
    for rank, ((split, tiles, _, matches), fallbacks) in enumerate(over_nccl(2, *job, env={"VLM_TP_PATCH_MODE": mode})):
        assert (split, tiles, matches) == ("items", 3 - rank, True), fallbacks
