"""`bench --requests` with real servers. No figure is held against a target here."""

import json
import shutil

import pytest
from native_models import native, qwen

from vlm_tp_patch.cli.main import main
from vlm_tp_patch.harness import images, process, serving
from vlm_tp_patch.harness.bench.requests import best_flags, report, rounds, server, stages, traffic, workloads
from vlm_tp_patch.harness.bench.requests.sides import Side, own_sides
from vlm_tp_patch.harness.cases import CASES
from vlm_tp_patch.harness.ranks import on_ranks
from vlm_tp_patch.patching.edits import Edits

SMALL_ENGINE = ["--max-model-len=512", "--max-num-seqs=16"]


@pytest.fixture
def bench(capsys, monkeypatch):
    """Runs the command in this process, whose fork server has already imported vLLM."""
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(*words, code=0):
        exit_code = main(["bench", "--json", *map(str, words)])
        out, err = capsys.readouterr()
        assert exit_code == code, out + err
        return json.loads(out) if out else err

    return run


@pytest.fixture(scope="module")
def session():
    with server.started(server.Deployment(qwen(2)["model"], 1, SMALL_ENGINE), own_sides([])[1]) as patched:
        yield patched.session()[0]


def total(session, name):
    return sum(sample.value for sample in session.samples() if sample.name == f"vllm:{name}_total")


def request_file(folder, *contents, **options):
    bodies = [{"model": "theirs", "messages": [{"role": "user", "content": each}], **options} for each in contents]
    lines = [{"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body} for body in bodies]
    (folder / "requests.jsonl").write_text("\r\n\r\n".join(map(json.dumps, lines)), encoding="utf-8-sig")
    return folder / "requests.jsonl"


# Name -> the requests of one round with a count of 1, the images or videos among them, those seen before, and figures.
IN_TURN = {"first_token_ms", "engine_ms", "stages_ms", "encoder_ms"}
WORKLOADS = {
    "small": (1, 1, 0, IN_TURN),
    "ordinary": (1, 1, 0, IN_TURN),
    "large": (1, 1, 0, IN_TURN),
    "several": (1, 8, 0, IN_TURN),
    "chat": (7, 28, 21, IN_TURN),
    "video": (1, 1, 0, IN_TURN),
    "load": (4, 4, 0, {"images_per_s", "engine_ms"}),
    "documents": (1, 1, 0, {"images_per_s", "first_token_ms", "engine_ms", "answer_ms"}),
    "stalls": (1, 1, 0, {"stall_ms", "gap_ms", "first_token_ms"}),
}


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_sends_its_traffic_and_only_a_chat_meets_the_cache(session, name, monkeypatch):
    monkeypatch.setattr(workloads, "DOCUMENT_TOKENS", 16)
    counters = "request_success", "mm_cache_queries", "mm_cache_hits"
    assert session.path == "/v1/chat/completions"
    before, [workload] = [total(session, counter) for counter in counters], workloads.named([name], [])
    figures = workload.measure(session, 1)
    *sent, names = WORKLOADS[name]
    assert [total(session, counter) - was for counter, was in zip(counters, before)] == sent
    assert all(figures[name] for name in names) and figures.get("p99_ms") is None
    if "stages_ms" in names:
        assert set(figures["stages_ms"]) == set(stages.STAGES) and min(figures["stages_ms"].values()) >= 0
        assert 0 < figures["encoder_ms"] < figures["stages_ms"]["prefill"]
        assert figures["engine_ms"] < figures["first_token_ms"]
    assert figures.get("answer_ms", 1e9) > figures.get("first_token_ms", 0)
    assert figures.get("stall_ms", 1) > figures.get("gap_ms", 0)


def test_a_running_server_with_a_file_whose_second_pass_finds_no_cache(session, bench, tmp_path, monkeypatch):
    monkeypatch.setattr(server, "DEFAULT_METRICS_LAG", session.metrics_lag)
    photograph = [serving.image_part(traffic.file_of((1280, 960))), serving.text_part("A long question, " * 4)]
    file = request_file(tmp_path, photograph, photograph, max_tokens=3, temperature=0)
    words = "--requests", 2, "--rounds", 1, "--base-url", f"{session.client.url}/v1/", "--workload", file
    assert "VLLM_API_KEY" in bench(*words, code=2)
    monkeypatch.setenv("VLLM_API_KEY", session.client.api_key + "\r\n")
    hits = total(session, "mm_cache_hits")
    result = bench(*words, "embedding", code=2)
    assert total(session, "mm_cache_hits") - hits == 4  # the second line's, in each of four passes
    [side], (row, refused) = result["sides"], result["rows"]
    figures = row[side["name"]]
    assert figures["answer_ms"] > figures["first_token_ms"] and figures["requests_per_s"] and side["kv_cache_tokens"]
    assert figures["shortcuts"]["threaded_preprocessing"] == figures["shortcuts"]["concurrent_preprocessing"] == 4
    assert "needs a pooling model" in refused["errors"][side["name"]]
    assert "threaded_preprocessing 4" in report.text(result) and session.client.api_key not in json.dumps(result)


def test_a_line_that_vllm_would_refuse_starts_no_server(bench, tmp_path):
    file = request_file(tmp_path, "fine", max_tokens="many")
    error = bench("--requests", "--model", qwen(2)["model"], "--workload", file, code=2)
    assert "requests.jsonl, line 1: max_tokens" in error and "starting" not in error


@pytest.mark.slow
def test_an_embedding_model_against_stock_with_other_settings(bench):
    production = [
        "--runner=pooling",
        "--disable-log-stats",
        "--port=1",
        "--served-model-name=theirs",
        "--ssl-keyfile=key.pem",
        *SMALL_ENGINE,
    ]
    options = ["--workload", "embedding", "--size", "64x48", "--rounds", 2, "--side-by-side"]
    against = ["--against", "VLLM_CPU_KVCACHE_SPACE=2 best-flags"]
    result = bench("--requests", 1, "--model", qwen(2)["model"], *options, *against, "--", *production)
    (stock, patched, peer), [row] = result["sides"], result["rows"]
    assert 2 * stock["kv_cache_tokens"] == 2 * patched["kv_cache_tokens"] == peer["kv_cache_tokens"]
    assert "torchcodec" in peer["settings"] and "cudagraph_mm_encoder: the engine is eager" in peer["left_out"]
    assert ["shortcuts" in row[name] for name in ("stock", "patched", "peer")] == [False, True, False]
    ratios = {(each["side"], each["against"]): each for each in row["ratios"] if each["figure"] == "first_token_ms"}
    assert set(ratios) == {("patched", "stock"), ("peer", "stock"), ("patched", "peer")}
    assert all(each["low"] < each["ratio"] < each["high"] for each in ratios.values())
    assert row["speedup"] == pytest.approx(row["stock"]["first_token_ms"] / row["patched"]["first_token_ms"])
    assert "99th percentile is left out" in report.text(result) and len(row["stock"]["rounds"]) == 2


def test_offline(bench):
    options = ["--workload", "offline", "--rounds", 1, "--", "--port=1", *SMALL_ENGINE]
    result = bench("--requests", 1, "--model", qwen(2)["model"], *options)
    [row] = result["rows"]
    assert row["stock"]["images_per_s"] and row["patched"]["shortcuts"]["concurrent_preprocessing"] == 4
    assert all(side["kv_cache_tokens"] and len(side["start_up_s"]) == 1 for side in result["sides"])


def test_the_patched_side_runs_at_a_size_at_which_stock_does_not_start(bench):
    options = ["--tp", 2, "--workload", "small", "--rounds", 1, "--", "--model-impl=transformers", *SMALL_ENGINE]
    result = bench("--requests", 1, "--model", CASES["llava-3-heads"].checkpoint(), *options)
    (stock, patched), [row] = result["sides"], result["rows"]
    assert stock["error"] and "initialization failed" not in stock["error"] and patched["error"] is None
    assert row["stock"] is row["speedup"] is None and row["patched"]["first_token_ms"] > 0
    assert f"stock did not start: {stock['error']}" in report.text(result)


@pytest.mark.slow
def test_a_projection_divides_unequal_images_among_pretended_ranks(bench, tmp_path, monkeypatch):
    monkeypatch.setattr("vlm_tp_patch.cli.bench_requests._is_projected", lambda tp: True)
    pictures = [serving.image_part(traffic.file_of(size)) for size in ((192, 192), (128, 128), (128, 96))]
    options = ["--tp", 2, "--workload", request_file(tmp_path, pictures, max_tokens=2), "--rounds", 1]
    result = bench("--requests", 1, "--model", qwen(3)["model"], *options, "--", *SMALL_ENGINE)
    (stock, _), [row] = result["sides"], result["rows"]
    assert "3 is not divisible by 2" in stock["error"] and row["patched"]["engine_ms"] > 0
    assert row["patched"]["shortcuts"]["data_parallel"]
    assert {each["basis"] for each in (result, row, stock)} == {"projected"} and "TP=2, projected" in report.text(
        result
    )


def _stage_times_around_the_shim(path):
    import os
    import time

    import torch
    from vllm.v1.worker.gpu.mm.encoder_cache import EncoderCache
    from vllm.v1.worker.gpu.mm.encoder_runner import EncoderRunner

    os.environ[stages.VARIABLE] = str(path)
    server.prepare_process()
    runner = EncoderRunner(torch.nn.Module(), 1, 1, EncoderCache(), torch.float32, torch.device("cpu"))
    with Edits() as edits:
        edits.wrap(EncoderRunner, "execute_mm_encoder", lambda *_: time.sleep(0.2))  # as own-towers does later
        runner.execute_mm_encoder(["an item"])
    return stages.in_file(path, 0)


def test_the_encoders_time_includes_what_the_shim_does_around_it(tmp_path):
    [found] = process.call(on_ranks, 1, _stage_times_around_the_shim, tmp_path / "stages").value
    assert found["encoder"] >= 0.2


def test_a_server_that_dies_in_one_workload_gets_the_others_and_a_bad_peer_stops_no_one():
    def kill(session, count):
        process.end_group(servers[-1].running.group)
        return small.measure(session, count)

    [small], servers = workloads.named(["small"], []), []
    schedule = rounds.Schedule([small._replace(measure=kill), small], 1, 1, False)
    stock, _, peer = own_sides(["best-flags --no-such-flag"])
    with Edits() as edits:
        edits.after(server.Server, "__init__", servers.append)
        ran, refused = rounds.on_own_servers(
            server.Deployment(qwen(2)["model"], 1, SMALL_ENGINE), [stock, peer], schedule, print
        )
    assert "the server is down" in ran.errors[0] and len(ran.rounds[1]) == 1 and len(servers) == 2
    assert "--no-such-flag" in refused.error


def _best_flags_on_a_gpu(models, words):
    import os

    from vlm_tp_patch.harness import runners

    runners.engine_defaults()
    del os.environ["VLM_TP_HARNESS_CPU"]  # only the stand-in's settings go; the flags are found without a device
    return [best_flags.applied_to(Side("peer"), model, words, False) for model in models]


def test_the_best_flags_are_those_that_the_model_has_and_keep_the_users():
    models, words = [qwen(2)["model"], native("llava-3-heads")["model"]], ["-cc", '{"cudagraph_capture_sizes": [1]}']
    has_all, llava = process.call(_best_flags_on_a_gpu, models, words).value
    compilation = json.loads(has_all.words[0].removeprefix("--compilation-config="))
    assert compilation == {**best_flags.COMPILATION, "cudagraph_capture_sizes": [1]} and not has_all.notes
    assert "cudagraph_mm_encoder: the model lacks it" in llava.notes and "cudagraph_mm_encoder" not in llava.words[0]


@pytest.mark.vllm("0.9.2")
def test_the_best_flags_are_those_that_the_release_has():
    [side] = process.call(_best_flags_on_a_gpu, ["any"], []).value
    assert [note.partition(":")[0] for note in side.notes if "this vLLM lacks it" in note] == [
        *("cudagraph_mm_encoder", "compile_mm_encoder", "image_backend")
    ]
    assert [word.partition(":")[0] for word in side.words] == ['--compilation-config={"cudagraph_capture_sizes"']


@pytest.mark.vllm("0.9.2")
def test_a_users_image_and_the_default_workload(bench, tmp_path, monkeypatch):
    assert server._metrics_lag() > 10  # this release's interval is fixed
    monkeypatch.setattr(server, "DEFAULT_METRICS_LAG", 0)
    model = shutil.copytree(CASES["llava-3-heads"].checkpoint(), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    config["text_config"]["architectures"] = ["LlamaForCausalLM"]  # which vLLM's own class needs
    (model / "config.json").write_text(json.dumps(config))
    images.pattern(300, 200, 0).convert("P").save(tmp_path / "own.png")
    options = ["--image", tmp_path / "own.png", "--size", "320x240", "--rounds", 1, "--model", model]
    result = bench("--requests", 2, *options, "--", "--max-model-len=512")
    assert [row["image"] for row in result["rows"]] == [str(tmp_path / "own.png"), "320x240"]
    for row in result["rows"]:
        for side in row["stock"], row["patched"]:
            assert set(side["stages_ms"]) == set(stages.STAGES)
            assert sum(side["stages_ms"].values()) == pytest.approx(side["first_token_ms"])  # two have mean = median
            assert side["stages_ms"]["preparation"] > 0 and side["images_per_s"] > 0 and side["p99_ms"] is None
    assert "own.png" in report.text(result) and "spread unknown" in report.text(result)
