"""The `verify` command and the harness's Python API, as users meet them."""

import contextlib
import io
import json
import re
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest
from PIL import Image
from support import COMMAND, OFF, call, engine_args, eventually, reference, run, started, variables

from vlm_tp_patch.cli.main import main
from vlm_tp_patch.harness import RunFailed, VllmRunner, compare_logprobs, images, process, runners
from vlm_tp_patch.harness.cases import CASES

CASE = "llava-3-heads"


def verify(*words, env=CASES[CASE].env):
    """Run the command in this process, whose fork server has already imported vLLM."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name, value in env.items():
            patch.setenv(name, str(value))
        for number in (signal.SIGTERM, signal.SIGHUP):
            stack.callback(signal.signal, number, signal.getsignal(number))
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            code = main(["verify", *map(str, words)])
    return subprocess.CompletedProcess(words, code, out.getvalue(), err.getvalue())


def logging_to(file):
    handlers = {"file": {"class": "logging.FileHandler", "filename": str(file)}}
    return {"version": 1, "handlers": handlers, "root": {"handlers": ["file"], "level": "INFO"}}


def awkward_images(folder):
    base, exif = images.pattern(90, 60, 0), Image.Exif()
    exif[0x0112] = 6  # rotate by 90 degrees
    alpha = base.copy()
    alpha.putalpha(images.pattern(90, 60, 1).convert("L"))
    alpha.save(folder / "alpha.png")
    base.convert("P").save(folder / "palette.png", transparency=0)
    base.convert("L").save(folder / "grey.png")
    base.convert("CMYK").save(folder / "cmyk.jpg")
    base.save(folder / "rotated.jpg", exif=exif)
    base.save(folder / "café au lait.webp")
    base.resize((1, 1)).save(folder / "dot.png")
    base.resize((3000, 20)).save(folder / "wide.png")
    return sorted(folder.iterdir())


def test_a_users_model_with_images_as_people_have_them(tmp_path):
    """Stock can't start this model at TP=2."""
    model, files = CASES[CASE].checkpoint(), awkward_images(tmp_path)
    extra = ["--", "--model-impl", "transformers", "--max-model-len", "512"]
    extra = ["--require-split", "--verbose", "--junit", tmp_path / "junit.xml", *extra]
    (tmp_path / "log.json").write_text(json.dumps(logging_to(tmp_path / "vllm.log")))
    env = {**CASES[CASE].env, "VLLM_LOGGING_CONFIG_PATH": tmp_path / "log.json"}
    done = verify("--model", model, "--image", *files, "--prompt", "What are these?", *extra, env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    row = next(line.split() for line in done.stdout.splitlines() if line.startswith(model))
    assert row[-4:-2] == ["crashes", "right"] and "CPU stand-in" in done.stdout
    answers = dict(line.split(": ", 1) for line in done.stdout.splitlines() if line.startswith(("Hugging", "patched")))
    assert answers["Hugging Face"] == answers["patched"]
    facts = {own.get("name"): own.get("value") for own in ElementTree.parse(tmp_path / "junit.xml").iter("property")}
    assert (facts["images sent"], facts["calls divided"], facts["stock"]) == ("8", "1 by items", "crashes")
    assert "model_impl=transformers" in facts["engine arguments"] and "calls split: 1 by items" in done.stdout


@pytest.mark.vllm("0.9.2")
def test_text_alone_divides_no_tower_though_the_engines_start_does():
    request = ["--model", CASES[CASE].checkpoint(), "--prompt", "Hello", "--require-split", "--mode", "weights"]
    done = verify(*request, "--json", "--", "--model-impl=transformers")
    [row] = json.loads(done.stdout)["rows"]
    assert (done.returncode, row["mode"], row["patched"]["verdict"]) == (1, "weights", "undivided")
    assert (row["exercised"]["calls"], row["exercised"]["why_undivided"]) == ({}, "no image was sent")


@pytest.mark.vllm("0.5.4")
def test_a_size_that_can_not_work_is_no_regression(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}')
    done = verify("--model", tmp_path, "--tp", "5", "--", "--enable-lora")
    assert done.returncode == 2 and re.search("TP=5 can't work: .* 12 query heads", done.stderr.splitlines()[0])


def _save_gpt2(folder):
    from padded_models import decoder

    decoder("GPT2", folder, hidden_size=192, num_attention_heads=3, num_key_value_heads=3)


@pytest.mark.vllm("0.5.4")
def test_nor_is_a_size_that_the_workers_refuse(tmp_path):
    process.call(_save_gpt2, tmp_path)
    done = verify("--model", tmp_path, "--tp", "2", "--prompt", "Once upon a time")
    assert done.returncode == 2 and re.search("TP=2 can't work: .* 3 query heads.* counts: 1, 3", done.stderr), (
        done.stderr
    )


def test_the_log_goes_where_vllms_does(tmp_path):
    (tmp_path / "log.json").write_text(json.dumps(logging_to(tmp_path / "vllm.log")))
    args = {"model": CASES[CASE].checkpoint()}
    env = {"VLLM_LOGGING_CONFIG_PATH": str(tmp_path / "log.json")}
    assert "[vlm_tp_patch]" not in call(CASE, _say, args, env=env).log
    assert (tmp_path / "vllm.log").read_text().count("[vlm_tp_patch] quiet") == 1
    log = call(CASE, _say, args, env={"VLLM_LOGGING_LEVEL": "ERROR"}).log
    assert "quiet" not in log and re.search(r"ERROR \d\d-\d\d \d\d:.* \[vlm_tp_patch\] loud", log)


def _say(args):
    from vlm_tp_patch.telemetry.log import log

    runners.engine_config(args)
    log().info("quiet")
    log().error("loud")


def test_bad_input_is_refused_at_once_and_by_name(tmp_path):
    images.pattern(300, 300, 0).save(tmp_path / "cut.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "cut.png").read_bytes()[:900])
    (tmp_path / "text.jpg").write_text("no image")
    Image.new("1", (12000, 12000)).save(tmp_path / "huge.png")
    for arguments, words in [
        *((["--model", "m", "--image", tmp_path / name], f"{name} {why}") for name, why in [
            ("cut.png", "can't be read"), ("text.jpg", "can't be read"),
            ("huge.png", "is too large"), ("none.png", "does not exist"),
        ]),
        (["--model", "./nowhere"], "model folder ./nowhere does not exist"),
        (["--case", "lava"], "there is no case 'lava'"),
        (["--case", "medusa"], "is the last release that has it"),
        (["--image", "a.png"], "need --model"),
        (["--video", "a.mp4"], "need --model"),
        (["--tp", "0"], "not a positive integer"),
    ]:  # fmt: skip
        done = run(COMMAND, "verify", *arguments, timeout=15)
        assert done.returncode == 2 and words in done.stderr and "Traceback" not in done.stderr


@pytest.mark.vllm("0.9.2")
def test_remote_code_runs_only_when_trusted(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    env = {"HF_MODULES_CACHE": tmp_path / "modules"}
    done = run(COMMAND, "verify", "--model", tmp_path, env=env)
    assert done.returncode == 2 and "trust" in done.stderr and not (tmp_path / "ran").exists()
    run(COMMAND, "verify", "--model", tmp_path, "--trust-remote-code", env=env)
    assert (tmp_path / "ran").exists()


@pytest.mark.vllm("0.9.2")
def test_a_fault_is_a_regression_when_the_shim_is_off():
    done = run(COMMAND, "verify", "--case", "chameleon-30b", env=OFF)
    assert done.returncode == 1 and "WRONG" in done.stdout
    assert all(words in done.stdout for words in (", token ", "expected top logprobs", "actual top logprobs"))


def marked(mark):
    found = []
    for file in Path("/proc").glob("[0-9]*/environ"):
        try:
            found += [file.parent.name] * (mark.encode() in file.read_bytes())
        except OSError:
            continue
    return found


@pytest.mark.vllm("0.5.4")
@pytest.mark.parametrize("number, code", [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_no_process_outlives_an_interrupted_run(number, code, tmp_path):
    command, env = [COMMAND, "verify", "--case", "medusa"], variables({"MARK": tmp_path, **OFF}, standin=False)
    options = {"stderr": subprocess.PIPE, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with started(command, env, **options) as child:
        assert any(line.endswith("stock\n") for line in child.stderr)  # which hangs
        assert eventually(lambda: len(marked(f"MARK={tmp_path}")) >= 4)
        child.send_signal(number)
        assert child.wait(15) == code
        assert eventually(lambda: not marked(f"MARK={tmp_path}"), 20)


@pytest.mark.vllm("0.9.2")
def test_ctrl_c_leaves_no_result_no_socket_and_no_shared_memory():
    with tempfile.TemporaryDirectory() as folder:
        junit = Path(folder, "junit.xml")
        command = [COMMAND, "verify", "--case", "chameleon", "--junit", junit]
        env = variables({"MARK": folder, "TMPDIR": folder}, standin=False)
        with started(command, env, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as child:
            while not (segments := shared_memory_of(marked(f"MARK={folder}"))):
                assert child.poll() is None
                time.sleep(0.1)
            time.sleep(0.3)
            child.send_signal(signal.SIGINT)
            assert child.wait(30) == 130
        assert [segment for segment in segments if Path(segment).exists()] == []
        assert list(Path(folder).iterdir()) == [junit] and "did not finish" in junit.read_text()


def shared_memory_of(pids):
    found = set()
    for pid in pids:
        with contextlib.suppress(OSError):
            found.update(re.findall(r"/dev/shm/psm_\w+", Path(f"/proc/{pid}/maps").read_text()))
    return found


def _chameleon_in_float64(folder, prompt, cast):
    """Not in bfloat16, whose convolutions take minutes in this torch on a CPU without AVX-512."""
    from vlm_tp_patch.harness import HfRunner

    def to_dtype(inputs):
        return {**inputs, "pixel_values": inputs["pixel_values"].double()}

    return HfRunner(folder, "float64", postprocess_inputs=to_dtype if cast else None).generate([prompt], 2)


@pytest.mark.vllm("0.5.4")
def test_the_python_api():
    args, prompts = engine_args("chameleon"), CASES["chameleon"].prompts()
    answers = VllmRunner(args["model"], tp=2, dtype="float32", max_model_len=2048).generate(prompts)
    assert compare_logprobs(reference("chameleon"), answers) < 1e-3
    [cast] = call("chameleon", _chameleon_in_float64, args["model"], prompts[1], True).value
    assert type(answers[0].token_ids) is type(cast.token_ids) is list
    with pytest.raises(RunFailed, match="should be the same"):
        call("chameleon", _chameleon_in_float64, args["model"], prompts[1], False)
