"""The model and the TP size are given in the same ways to `plan`, `verify` and `bench`."""

import os
import shlex

import pytest

from vlm_tp_patch.cli.main import main, parse

FILES = {
    "serve.yaml": "model: m\ntensor_parallel_size: 4\nhf-token: hunter2\n",
    "broken.yaml": "port: 1\napi-key: *hunter2\n",
    "empty.yaml": "",
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)


@pytest.mark.parametrize("command", ["plan", "verify", "bench"])
@pytest.mark.parametrize(
    "line",
    [
        "m --tp 4 -- --port 1",
        "--model m -- --port 1 -tp 4",
        "-- m -tp=4 --port 1",
        "-- vllm serve m --tensor-parallel-size 4 --api-key hunter2 hunter3 --port 1",
        "-- serve --model=m --tensor_parallel_size=4 --port 1 --api_key=hunter2",
        "m --model m --tp 4 -- env A=1 /bin/vllm serve m --port 1 --tensor-parallel 4",
        "-- python3 -m vllm.entrypoints.openai.api_server --port 1 --model m -tp 4",
        "-- 'A=1 vllm serve m \\\n -tp 4 --port 1'",
    ],
)
def test_every_way_gives_the_same(command, line):
    args = parse([command, *shlex.split(line)])
    assert (args.model, args.tp, args.rest) == ("m", [4] if command == "bench" else 4, ["--port", "1"])


def test_without_a_size_a_whole_line_means_one_rank_as_it_does_to_vllm():
    assert [parse([command, "m"]).tp for command in ("plan", "verify", "bench")] == [2, 2, None]
    assert parse(["plan", "--", "m", "--port", "1"]).tp == 2
    assert parse(["plan", "--", "vllm", "serve", "m"]).tp == 1


def test_a_config_file_is_read_and_the_line_overrides_it():
    args = parse(shlex.split("plan -- vllm serve --config=serve.yaml"))
    assert (args.model, args.tp, args.rest) == ("m", 4, ["--config", os.path.abspath("serve.yaml")])
    assert os.environ["HF_TOKEN"] == "hunter2"
    args = parse(shlex.split("plan -- vllm serve other -tp 2 --config serve.yaml"))
    assert (args.model, args.tp) == ("other", 2)


def test_variables_and_the_hubs_token_go_to_the_environment():
    args = parse(shlex.split("verify -- VLM_TP_PATCH_MODE=data EMPTY= vllm serve m --hf-token hunter2"))
    assert [os.environ[name] for name in ("VLM_TP_PATCH_MODE", "EMPTY", "HF_TOKEN")] == ["data", "", "hunter2"]
    assert args.rest == []


def test_run_keeps_its_command():
    words = shlex.split("vllm serve m -tp 2 --api-key hunter2")
    assert parse(["run", "--", *words]).rest == words


@pytest.mark.parametrize(
    "line, cause",
    [
        ("plan", "plan needs a model"),
        ("plan a --model b", "different models are given: a and b"),
        ("verify --model a -- vllm serve b --api-key hunter2", "different models are given: a and b"),
        ("plan a -- --config serve.yaml", "different models are given: a and m"),
        ("plan m --tp 2 -- -tp 4", "different TP sizes are given: 2 and 4"),
        ("bench m --tp 1 2 -- -tp 2", "different TP sizes are given: 1 2 and 2"),
        ("plan m -- -tp -1", "--tensor-parallel-size after `--`: '-1' is not a positive integer"),
        ("plan m -- -tp --port 1", "-tp after `--` needs a value"),
        ("plan -- vllm serve ./nowhere", "model folder ./nowhere does not exist"),
        ("plan -- vllm bench m", "only `vllm serve`"),
        ("plan m -- --config none.yaml", "--config none.yaml does not exist"),
        ("plan m -- --config broken.yaml", "is not valid YAML, at line 2"),
        ("plan m -- --config empty.yaml", "has to hold `option: value` lines"),
        ("plan m --api-key hunter2", "unrecognized arguments: --api-key; vLLM's arguments go after `--`"),
    ],
)
def test_a_bad_line_is_refused_without_its_secrets(line, cause, capsys):
    assert main(shlex.split(line)) == 2
    errors = capsys.readouterr().err
    assert cause in errors and "hunter2" not in errors
