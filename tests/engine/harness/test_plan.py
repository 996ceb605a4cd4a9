"""`plan` says what the engine then does."""

import json
import os
import re
import signal

import pytest
from padded_models import MODELS, decoder, heads
from support import call, engine_args

from vlm_tp_patch.cli.main import main
from vlm_tp_patch.harness import engine_options, environment, process, runners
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


@pytest.fixture
def command(capsys, monkeypatch):
    """Run `vlm-tp-patch` in this process, whose fork server has already imported vLLM."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    monkeypatch.setattr(os, "environ", os.environ.copy())
    yield lambda *words: (main(list(map(str, words))), *capsys.readouterr())
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.mark.vllm("0.5.4")
def test_nothing_to_do_is_an_answer_and_so_is_a_size_that_can_not_work(command, tmp_path):
    config = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "n_layer": 1, "n_head": 12, "vocab_size": 256}
    (tmp_path / "config.json").write_text(json.dumps(config))
    code, text, _ = command("plan", tmp_path)
    assert code == 0 and "at TP=2" in text and "Nothing to do, because the model takes no images." in text
    code, text, _ = command("plan", "--json", "--", "vllm", "serve", tmp_path, "--port", "8001", "-tp", "5")
    plan = json.loads(text)
    assert code == 1 and re.search("12 query heads.*its output projection", plan["patched"]["cause"])
    assert (plan["stock"]["sizes_that_work"], plan["patched"]["sizes_that_work"]) == ([1, 2, 4], [1, 2, 3, 4, 6])


def _read_serve_lines(lines):
    found = []
    for words in lines:
        try:
            found.append(engine_options.parse(words))
        except ValueError as error:
            found.append(str(error))
    return found, engine_options.model_position(["--tokenizer", "m", "--enforce-eager", "m", "--port", "8001"])


@pytest.mark.vllm("0.5.4", "0.9.2", "newest")
def test_vllms_parser_reads_the_servers_options_and_they_are_left_out(tmp_path):
    (tmp_path / "serve.yaml").write_text("model: m\ntensor-parallel-size: 2\nport: 8001\nmax-model-len: 99\n")
    words = ["--port=8001", "--served-model-name", "a", "b", "--max_model_len", "99", "--dtype", "half"]
    lines = [words, ["--api-kye", "hunter2"]]
    if environment.release() >= (0, 9):
        lines.append(["--config", str(tmp_path / "serve.yaml"), "--api-server-count", "2", "--dtype", "half"])
    (given, refusal, *from_file), position = process.call(_read_serve_lines, lines).value
    assert all(args == {"max_model_len": 99, "dtype": "half"} for args in (given, *from_file))
    assert refusal.endswith("unrecognized arguments: --api-kye") and position == 3


def test_a_refusal_of_the_configuration_is_vllms_sentence(command):
    code, _, errors = command("plan", "--", CASES[CASE].checkpoint(), "--api-key", "hunter2", "--max-model-len=999999")
    assert code == 2 and "max_model_len (999999) is greater than" in errors.splitlines()[-1]
    assert not re.search("hunter2|validation error|pydantic", errors)


def test_a_quantized_hybrid_is_judged_without_a_gpu_and_its_cost_is_given(tmp_path):
    process.call(MODELS["fp8 qwen3.5"].save, tmp_path)
    plan = planning.run(str(tmp_path), 3, [], print, sizes=[2])
    assert (plan["stock"]["sizes_that_work"], plan["patched"]["sizes_that_work"]) == ([1, 2], [1, 2, 3])
    linear, full = 256 * (2 * 16 * 128 + 3 * 48 * 128 + 2 * 48) + 4 * (2 * 16 + 48) * 128, 256 * 128 * (3 * 24 + 2 * 4)
    costs = {"attention": (linear / 8 + full / 2) / (linear + full), "mlp": 0.5, "kv_cache": 0.5, "state": 0.125}
    assert {name: plan["padding"][name] for name in costs} == pytest.approx(costs)
    assert "50% to a token's KV cache, and 12% to linear attention's state." in report.text(plan)


def _save_with_a_norm_over_all_heads(folder):
    decoder("Olmo2", folder, **heads(6, 3, hidden_size=384))


def test_the_layer_and_the_count_at_fault_are_named_and_only_the_table_lists_sizes(tmp_path):
    causes = []
    for name, save in ("hybrid", MODELS["qwen3.5"].save), ("norm", _save_with_a_norm_over_all_heads):
        process.call(save, tmp_path / name)
        found = process.call(planning._try_sizes, str(tmp_path / name), [1, 3, 4], [], env={environment.RECORDS: ""})
        causes += [{size: result["cause"] for size, result in side.items()} for side in found.value]
    stock_hybrid, _, stock, patched = causes
    assert "TP=3 does not divide output_size=256 in visual.merger.linear_fc1" in stock_hybrid[3]
    assert stock[4].startswith("in the language model: Total number of attention heads (6)")
    assert "6 query heads" in patched[4] and "can't pad it, because" in patched[4]
    assert not any("sizes" in cause for cause in patched.values())
