"""`verify --model` on videos, and on models that embed, classify or score."""

import json
import os
import shutil
from dataclasses import replace

import pytest
from support import OFF, call
from test_verify import verify

from vlm_tp_patch.harness import Prompt, images, media, runners, video_files
from vlm_tp_patch.harness.cases import CASES
from vlm_tp_patch.harness.verify import user_model
from vlm_tp_patch.harness.verify.comparison import Runs

CASE = "own-qwen3-vl"
SMALL = ["--max-model-len", "512", "--max-num-seqs", "2"]
RERANKER = {
    "architectures": ["Qwen3VLForSequenceClassification"],
    "classifier_from_token": ["n", "y"],
    "is_original_qwen3_reranker": True,
}
ENCODER = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    import cv2

    paths = [tmp_path_factory.mktemp("clips") / name for name in ("wide.mp4", "tall café.avi")]
    for seed, (path, size, codec) in enumerate(zip(paths, [(96, 64), (64, 96)], ["mp4v", "MJPG"])):
        writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*codec), 4, size)
        for frame in media.video(*size, 12, seed)[0]:
            writer.write(frame)
        writer.release()
    return paths


def test_videos_reach_the_tower_and_max_tokens_sets_the_length(clips):
    request = "--model", CASES[CASE].checkpoint(), "--video", *clips, "--max-tokens", 40, "--mode", "data"
    done = verify(*request, "--require-split", "--json", "--", *SMALL)
    assert done.returncode == 0, done.stdout + done.stderr
    [row] = json.loads(done.stdout)["rows"]
    assert (row["reference"], row["stock"]["verdict"], row["patched"]["verdict"]) == ("stock TP=1", "right", "right")
    assert (row["exercised"]["videos"], row["exercised"]["items_by_rank"]) == (2, [1, 1])
    assert user_model.MAX_TOKENS < len(row["patched"]["answers"][0]) <= 40  # a token is at most one character


def _frame_counts(path, model, rates):
    configs = [runners.engine_config({"model": model, "media_io_kwargs": {"video": rate}}) for rate in rates]
    videos = [video_files.load(path, config.model_config).data["video"][0] for config in configs]
    return [len(getattr(video, "media", video)[0]) for video in videos]


def test_a_videos_frames_are_those_that_the_server_takes(clips):
    """The clip has 12 frames in 3 s. vLLM's plain loader takes them all, and that for Qwen3-VL two a second."""
    assert call(CASE, _frame_counts, clips[0], CASES[CASE].checkpoint(), [{}, {"fps": 3}]).value == [6, 9]


def test_a_bad_video_is_refused_by_name_before_any_engine_starts(clips, tmp_path):
    (tmp_path / "cut.mp4").write_bytes(clips[0].read_bytes()[:900])
    (tmp_path / "empty.mp4").touch()
    os.mkfifo(tmp_path / "pipe.mp4")
    for case, file, why in [
        (CASE, tmp_path / "none.mp4", "does not exist"),
        (CASE, tmp_path / "pipe.mp4", "is not a regular file"),
        (CASE, tmp_path / "empty.mp4", "is empty"),
        (CASE, tmp_path / "cut.mp4", "is refused by vLLM"),
        ("own-llava", clips[0], "is refused by vLLM: At most 0 video"),
    ]:
        done = verify("--model", CASES[case].checkpoint(), "--video", file)
        assert done.returncode == 2 and f"video {file} {why}" in done.stderr and "reference" not in done.stderr


def test_max_tokens_is_refused_where_it_can_not_work():
    done = verify("--model", CASES[CASE].checkpoint(), "--max-tokens", 3, "--", "--runner", "pooling")
    assert done.returncode == 2 and "--max-tokens does not apply" in done.stderr
    done = verify("--case", "llava-3-heads", "--max-tokens", 5000)
    assert done.returncode == 2 and "5000 new ones exceed max_model_len" in done.stderr


def with_a_fault_in_the_tower(comparison, folder, factor):
    """Run the comparison's prompts on a copy of the model in which half of the tower's outputs are scaled."""
    from safetensors.numpy import load_file, save_file

    weights = load_file(shutil.copytree(CASES[CASE].checkpoint(), folder) / "model.safetensors")
    [name] = [name for name in weights if name.endswith("visual.merger.linear_fc2.weight")]
    weights[name][:128] *= factor
    save_file(weights, folder / "model.safetensors")
    return call(CASE, *comparison.job(1, model=str(folder)))


def pooling_comparison(folder, *extra):
    files = [str(folder / f"{seed}.png") for seed in range(2)]
    for seed, file in enumerate(files):
        images.pattern(128, 96, seed).save(file)
    request = user_model.Request(CASES[CASE].checkpoint(), 2, ["--runner", "pooling", *SMALL, *extra], images=files)
    return replace(user_model.comparison_of(request, 120), modes=("data",), env=CASES[CASE].env, require_split=True)


@pytest.mark.parametrize(
    "extra, output, reference, factor",
    [
        pytest.param([], "embed [256]", "stock TP=1", 1.001, id="embedding"),
        pytest.param(
            ["--dtype", "bfloat16", "--hf-overrides", json.dumps(RERANKER)], "classify [1]", "stock TP=1, float32", 0.5,
            id="score in half precision", marks=pytest.mark.slow,
        ),
    ],
)  # fmt: skip
def test_a_pooling_model_is_right_and_a_fault_in_its_tower_is_caught(extra, output, reference, factor, tmp_path):
    comparison = pooling_comparison(tmp_path, *extra)
    runs = comparison.run(print)
    [row] = comparison.judge(runs)
    assert (row.reference, row.stock.verdict, row.patched.verdict) == (reference, "right", "right"), row.patched.detail
    assert row.patched.answers[0].startswith(output) and row.patched.answers[0] != row.patched.answers[1]

    faulty = with_a_fault_in_the_tower(comparison, tmp_path / "faulty", factor)
    [row] = comparison.judge(runs._replace(patched={"data": faulty}))
    assert row.patched.verdict == "wrong" and "outputs differ by" in row.patched.detail


def test_a_wrong_score_is_caught(tmp_path):
    comparison = pooling_comparison(tmp_path, "--hf-overrides", json.dumps(RERANKER))
    sound, faulty = call(CASE, *comparison.job(1)), with_a_fault_in_the_tower(comparison, tmp_path / "faulty", 1.01)
    [row] = comparison.judge(Runs(sound.value, {"data": faulty}, sound, None))
    assert (row.stock.verdict, row.patched.verdict) == ("right", "wrong")
    assert "outputs differ by" in row.patched.detail and "expected: classify [1]" in row.patched.detail


def _save_bert(folder, text):
    """Save a classifier, and return transformers' probabilities for `text`."""
    import transformers

    from vlm_tp_patch.harness.checkpoints.common import roughen, tokenizer

    model = roughen(transformers.BertForSequenceClassification(transformers.BertConfig(**ENCODER, num_labels=3)))
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return model(**tokenizer()(text, return_tensors="pt")).logits.softmax(-1)[0].tolist()


def test_the_stand_in_classifies_with_bidirectional_attention(tmp_path):
    expected = call(CASE, _save_bert, tmp_path, "Once upon a time", env=OFF).value
    [actual] = call(
        CASE, runners.pool, {"model": str(tmp_path), "dtype": "float32"}, [Prompt("Once upon a time")]
    ).value
    assert actual.task == "classify" and actual.values.tolist() == pytest.approx(expected, abs=1e-5)


def _save_clip(folder):
    import transformers
    from tokenizers import Tokenizer, models

    from vlm_tp_patch.harness.checkpoints.common import roughen, wrap_tokenizer
    from vlm_tp_patch.harness.checkpoints.transformers_models import SQUARE, VISION

    config = transformers.CLIPConfig(text_config=ENCODER, vision_config=VISION)
    roughen(transformers.CLIPModel(config)).save_pretrained(folder)
    words = wrap_tokenizer(Tokenizer(models.BPE({chr(33 + at): at for at in range(94)}, [])))  # vLLM needs 0 to be text
    pixels = transformers.CLIPImageProcessor(size={"shortest_edge": 56}, crop_size=SQUARE)
    transformers.CLIPProcessor(pixels, words).save_pretrained(folder)


@pytest.mark.slow
def test_clip_is_sent_images_without_a_text(tmp_path):
    call(CASE, _save_clip, tmp_path, env=OFF)
    done = verify("--model", tmp_path, "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    [row] = json.loads(done.stdout)["rows"]
    assert row["exercised"]["images"] == 2 and len(set(row["patched"]["answers"])) == 2
    images.pattern(60, 45, 0).save(tmp_path / "a.png")
    assert "but not both" in verify("--model", tmp_path, "--image", tmp_path / "a.png", "--prompt", "A cat").stderr
