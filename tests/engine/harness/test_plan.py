"""`plan` says what the engine then does."""

import json

import pytest
from support import COMMAND, call, engine_args, run

from vlm_tp_patch.harness import runners
from vlm_tp_patch.harness.cases import CASES
from vlm_tp_patch.harness.plan import report
from vlm_tp_patch.harness.plan import run as planning
from vlm_tp_patch.telemetry.records import CallRecord, ModelBuilt, TowerPlan

CASE = "llava-3-heads"


def weight_bytes(worker):
    return sum(param.nbytes for param in worker.model_runner.model.parameters())


def serve(args, prompts):
    llm = runners.start_engine(args)
    runners.ask(llm, prompts)
    return llm.collective_rpc(weight_bytes)[0]


@pytest.mark.parametrize("mode", ["auto", pytest.param("weights", marks=pytest.mark.vllm("0.9.2"))])
def test_the_engine_does_what_was_planned(mode, monkeypatch):
    monkeypatch.setenv("VLM_TP_PATCH_MODE", mode)
    words = ["--model-impl=transformers", "--dtype=float32"]
    plan = planning.run(CASES[CASE].checkpoint(), 2, words, print, sizes=())
    env = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    engine = call(CASE, serve, engine_args(CASE), CASES[CASE].prompts(), env=env)

    [built] = [record for record in engine.records if isinstance(record, ModelBuilt)]
    assert (plan["model_class"], plan["patches"]) == (built.model_class, built.actions)
    assert engine.log.count(built.describe()) == 1 and "splits model.vision_tower" in built.describe()
    assert plan["patched"]["weight_bytes"] == engine.value
    towers = {(r.name, r.mode, r.bytes_per_rank) for r in engine.records if isinstance(r, TowerPlan)}
    assert {(tower["name"], tower["mode"], tower["bytes_per_rank"]) for tower in plan["towers"]} == towers
    assert plan["towers"][0]["several_items"] in {r.split for r in engine.records if isinstance(r, CallRecord)}
    assert not plan["stock"]["starts"] and plan["patched"]["sizes_that_work"] == [1, 2]
    assert "stock does not start: " in report.text(plan)


def test_the_engine_does_what_was_planned_for_a_tower_that_vllm_implements():
    case = CASES["own-qwen3-vl"]
    plan = planning.run(case.checkpoint(), 2, ["--dtype=float32"], print, sizes=())
    env = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    engine = call(case.name, serve, engine_args(case.name), case.prompts(), env=env)

    [built] = [record for record in engine.records if isinstance(record, ModelBuilt)]
    assert (plan["model_class"], plan["patches"]) == (built.model_class, built.actions)
    assert plan["stock"]["weight_bytes"] == plan["patched"]["weight_bytes"] == engine.value
    assert "one image or tile: as on stock\n  several: data parallel" in report.text(plan)


@pytest.mark.vllm("0.5.4")
def test_nothing_to_do_is_an_answer_and_so_is_a_size_that_can_not_work(tmp_path):
    config = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "n_layer": 1, "n_head": 12, "vocab_size": 256}
    (tmp_path / "config.json").write_text(json.dumps(config))
    done = run(COMMAND, "plan", tmp_path)
    assert done.returncode == 0 and "Nothing to do, because the model takes no images." in done.stdout
    done = run(COMMAND, "plan", tmp_path, "--tp", "5", "--json")
    plan = json.loads(done.stdout)
    assert done.returncode == 1 and "heads (12)" in plan["patched"]["cause"]
    assert (plan["stock"]["sizes_that_work"], plan["patched"]["sizes_that_work"]) == ([1, 2, 4], [1, 2, 3, 4, 6])
