"""The parts of `bench --requests` that need no server: the user's file, the sides, and what counts as noise."""

import io
import json
import math
import random

import pytest
from PIL import Image

from vlm_tp_patch.cli.main import parse
from vlm_tp_patch.harness import images, serving
from vlm_tp_patch.harness.bench.requests import request_file, rounds, summary, traffic, workloads
from vlm_tp_patch.harness.bench.requests.session import p99_ms
from vlm_tp_patch.harness.bench.requests.sides import own_sides

PICTURE = serving.image_part(traffic.file_of((64, 48)))
BODIES = [{"messages": [{"role": "user", "content": content}]} for content in ("é\u2028", [PICTURE], [PICTURE])]
LINES = [json.dumps({"custom_id": "a", "url": request_file.CHAT, "body": body}, ensure_ascii=False) for body in BODIES]


def read(tmp_path, data):
    (tmp_path / "requests.jsonl").write_bytes(data if isinstance(data, bytes) else data.encode())
    return request_file.read(str(tmp_path / "requests.jsonl"))


@pytest.mark.parametrize(
    "text",
    ["\n".join(LINES), "\ufeff" + "\r\n".join(LINES) + "\r\n", "\n \n".join(LINES), "\n".join(map(json.dumps, BODIES))],
    ids=["clean", "a BOM and CRLF", "blank lines", "bodies alone"],
)
def test_a_file_as_people_save_it(tmp_path, text):
    assert [request.body for request in read(tmp_path, text)] == BODIES


def _with_image(url):
    return json.dumps({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]})


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{broken", "not one JSON object"),
        ("[1]", "JSON objects"),
        ('{"body": {"prompt": "a"}}', "`messages`"),
        ('{"url": "/v1/score", "body": {}}', "only POST to"),
        ('{"url": "/v1/embeddings", "body": {"input": "a"}}', "the lines before it"),
        (_with_image("data:image/png;base64,AAAA"), "an image can't be read"),
        (_with_image("data:image/png;base64,A"), "not base64"),
        ("\udce9", "not UTF-8"),
    ],
)
def test_a_bad_line_is_refused_with_its_number(tmp_path, line, cause):
    with pytest.raises(ValueError, match=f"requests.jsonl, line 3.*{cause}"):
        read(tmp_path, f"{LINES[0]}\n\n{line}\n".encode(errors="surrogateescape"))


def test_each_pass_has_new_images_which_repeat_as_the_files_do(tmp_path):
    requests = read(tmp_path, "\n".join([*LINES, _with_image("http://localhost/cat.png")]))
    passes = [request_file.renewed(requests, with_cache_salt=True) for _ in range(2)]
    (a, b, by_url), (c, _, again) = ([r.body["messages"][0]["content"][0] for r in each[1:]] for each in passes)
    assert PICTURE != a == b != c and by_url["uuid"] != again["uuid"]
    assert len({request.body["cache_salt"] for each in passes for request in each}) == 2
    assert [request.body for request in requests[:3]] == BODIES


@pytest.mark.parametrize(
    ("kind", "mode"), [("JPEG", "RGB"), ("JPEG", "L"), ("PNG", "P"), ("PNG", "I;16"), ("WEBP", "RGBA")]
)
def test_a_copy_of_an_image_has_its_format_and_size_and_other_pixels(kind, mode):
    images.photograph(320, 240).convert("L" if mode == "I;16" else "RGB").convert(mode).save(file := io.BytesIO(), kind)
    copies = traffic.new_images(file.getvalue(), 2)
    first, second = (Image.open(io.BytesIO(copy)) for copy in copies)
    assert first.format == kind and first.size == (320, 240) and first.tobytes() != second.tobytes()
    assert len(copies[0]) == pytest.approx(len(file.getvalue()), rel=0.2)


def test_a_peer_takes_variables_the_preset_and_arguments_and_shows_no_secret():
    line = "HF_TOKEN=hush A='b c' P=http://u:hush@h best-flags "
    line += '--api-key hush hush -x \'{"secret": "hush"}\' --max-num-batched-tokens 8'
    _, _, peer, preset, stock = own_sides([line, "best-flags", "stock"])
    assert peer.has_best_flags and peer.env["A"] == "b c" and peer.env["VLM_TP_PATCH"] == "0"
    assert (
        peer.describe()
        == "HF_TOKEN=... 'A=b c' P=http://...@h --api-key ... ... -x '{\"secret\": \"...\"}' --max-num-batched-tokens 8"
    )
    assert (peer.name, preset.name, stock.name, stock.describe()) == ("peer-1", "best-flags", "peer-3", "")
    with pytest.raises(ValueError, match="not 'best_flags'"):
        own_sides(["best_flags"])


def test_a_peer_may_be_one_option():
    assert parse(["bench", "--requests", "--against", "--enforce-eager", "--against", ""]).against == [
        "--enforce-eager",
        "",
    ]


def test_an_unknown_workload_and_an_image_that_none_would_use_are_refused():
    with pytest.raises(ValueError, match="'lode' is no file, and none of: .*load"):
        workloads.named(["lode"], [])
    with pytest.raises(ValueError, match="--image and --size are for"):
        workloads.named(["video"], [(64, 48)])


@pytest.mark.parametrize("count", [2, 3, 5, 12])
@pytest.mark.parametrize("noise", [0.01, 0.3])
def test_equal_sides_are_called_noise_19_times_in_20(count, noise):
    chance = random.Random(0)
    trials = [summary.ratio_of([chance.lognormvariate(0, noise) for _ in range(count)]) for _ in range(1000)]
    assert sum(trial.verdict == summary.NOISE for trial in trials) >= 935


def test_a_steady_difference_is_found_and_one_round_claims_nothing():
    verdicts = [summary.ratio_of(each).verdict for each in ([1.2, 1.22, 1.19], [0.8, 0.81, 0.8], [1.03] * 9, [2.0])]
    assert verdicts == ["faster", "slower", "noise", "unknown"] and summary.ratio_of([0.69, 0.97]).verdict == "noise"


def test_more_a_second_and_fewer_ms_are_both_faster():
    [workload], (stock, patched) = workloads.named([], []), own_sides([])
    everyone = [
        rounds.Results(side, rounds={0: [{"first_token_ms": 100 / gain, "images_per_s": 10 * gain}] * 2})
        for side, gain in ((stock, 1), (patched, 2))
    ]
    [row] = summary.rows([workload], 1, everyone)
    assert [math.isclose(each["ratio"], 2) and each["verdict"] for each in row["ratios"]] == ["faster"] * 2


def test_no_percentile_from_too_few_requests():
    assert p99_ms([1] * 99) is None and p99_ms([*[1] * 98, 2, 3]) == 2000
