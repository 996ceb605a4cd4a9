"""Compares what reaches the encoder from a recorded processor with stock's, for the families in wide use."""

import random

from outcomes import as_people_save_them, outcome
from processors import Processor, in_the_worker

from vlm_tp_patch.harness import images, media

FAMILIES = [
    *("qwen2_5_vl", "qwen3_vl", "gemma3", "internvl", "internvl_chat", "llava", "llava_next", "llava_onevision"),
    *("pixtral", "mistral3", "glm4v", "smolvlm", "deepseek_vl2", "deepseek_ocr", "paddleocr_vl", "dots_ocr"),
]
WITH_VIDEO = "qwen2_5_vl", "qwen3_vl", "internvl", "internvl_chat", "llava_onevision", "glm4v"
IN_FLOATS = "qwen3_vl", "gemma3"  # which by default send 8 bits
ARGS = {"smolvlm": {"mm_processor_kwargs": {"backend": "torchvision"}}}  # its default from torchvision 0.27
CASES = [*FAMILIES, *(f"{family} in floats" for family in IN_FLOATS)]


def requests(family, saved, rounds):
    """Yield the arguments of each call. Each family gets two of the saved files, so each file comes to several."""
    chance = random.Random(family)
    sizes = [(1, 1), (1201, 7), (3, 977), (448, 448), (1311 * rounds, 931 * rounds)]
    sizes += [(chance.randint(30, 700 * rounds), chance.randint(30, 700 * rounds)) for _ in range(rounds**2)]
    made = [images.photograph(211, 199, seed).resize(size) for seed, size in enumerate(sizes)]
    files = [saved[(2 * FAMILIES.index(family) + number) % len(saved)] for number in range(2 * rounds)]
    yield from (([image], {}) for image in (*made, *files))
    yield [made[-1].resize((401, 333)), files[0], files[0].rotate(3)], {}
    for _ in range(rounds if family in WITH_VIDEO else 0):
        clips = [media.video(chance.randint(90, 500), chance.randint(90, 400), count, count) for count in (4, 5)]
        yield [], {"video": clips[:1]}
        yield [], {"video": [*clips, clips[0]][: 3 if family.startswith("qwen") else 1]}


def compare(case, device, rounds, saved):
    """Return each request's outcome and bytes on stock and recorded, and how many of them were left to stock."""
    family, _, in_floats = case.partition(" ")
    processor = Processor(family, **{"mm_device_do_normalize": False} if in_floats else ARGS.get(family, {}))
    recorder, found = processor.start_recording(device=device), []
    left_to_stock = []
    for pictures, options in requests(family, saved, rounds):
        sent = []

        def reaches_the_encoder(call, pictures=pictures, options=options, sent=sent):
            inputs, nbytes = in_the_worker(call(*pictures, **options), device)
            sent.append(nbytes)
            return inputs

        recorder.has_recorded = False
        found.append((*(outcome(reaches_the_encoder, call) for call in (processor, processor.recorded)), sent))
        left_to_stock += [recorder.why_not] * (bool(sent) and not recorder.has_recorded)
    return found, left_to_stock


def compare_all(cases, device="cpu", rounds=1):
    from vlm_tp_patch.integration.frontend import recorder

    recorder.MIN_PIXELS, saved = 0, as_people_save_them()
    return {case: compare(case, device, rounds, saved) for case in cases}


def assert_same(found, left_to_stock):
    assert [ours for _, ours, _ in found] == [stock for stock, *_ in found] and not left_to_stock
    sizes = [sent for *_, sent in found if sent]  # the other requests are stock's refusals
    assert len(sizes) >= 7 and all(ours <= stock + 50_000 for stock, ours in sizes)
    assert any(ours < 0.7 * stock for stock, ours in sizes)
