"""vLLM's own processors give the same bits, shapes and cache keys with `image-preparation` as without."""

import io
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from outcomes import as_people_save_them, digest, outcome
from processors import ENV, Processor
from support import OFF

from vlm_tp_patch.harness import environment, images, process, runners
from vlm_tp_patch.integration.compat import processing
from vlm_tp_patch.preprocess import cores
from vlm_tp_patch.telemetry.records import Fallback, Prepared

pytestmark = pytest.mark.vllm("newest", "0.9.2")
FAMILIES = ["deepseek_vl2"] if environment.release() >= (0, 10) else ["deepseek_vl2", "llava_next", "pixtral"]
FIRST = FAMILIES[0]


def requests(family, saved):
    from PIL import Image

    chance = random.Random(family)
    sizes = [
        (1, 1),
        (1201, 7),
        (3, 977),
        (896, 896),
        (61, 47),
        (1283, 967),
        (chance.randint(500, 999), chance.randint(500, 1500)),
    ]
    made = [images.photograph(*size, seed) for seed, size in enumerate(sizes)]
    file = io.BytesIO()
    made[-1].save(file, "JPEG")
    for image in (*made, *saved[:3], made[-1].convert("RGBA"), Image.open(io.BytesIO(file.getvalue()[:-3000]))):
        yield lambda processor, image=image: processor(image.copy())
    yield lambda processor: processor(*made[-3:])


def helpers_seconds():
    ours = [thread for thread in threading.enumerate() if thread.name.startswith("vlm_tp_patch")]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in ours)


def prepare_all():
    """For each family: stock's outcomes, ours, and for how long other threads worked on them."""
    import vlm_tp_patch

    saved, results = as_people_save_them(), {}
    processors = {family: Processor(family) for family in FAMILIES}
    for family, processor in processors.items():
        before = helpers_seconds()
        results[family] = (
            [outcome(request, processor) for request in requests(family, saved)],
            helpers_seconds() - before,
        )

    some = list(requests(FIRST, saved))[3:10]
    with ThreadPoolExecutor(7) as pool:  # a tokenizer serves one thread at a time
        at_once = list(pool.map(outcome, some, [Processor(FIRST) for _ in some]))

    vlm_tp_patch.uninstall()
    before = helpers_seconds()
    stock = {
        family: [outcome(request, own) for request in requests(family, saved)] for family, own in processors.items()
    }
    return results, stock, at_once, helpers_seconds() - before


@pytest.fixture(scope="module")
def run():
    return process.call(prepare_all, env={**ENV, "HF_HUB_OFFLINE": "1", "VLM_TP_PATCH_THREADS": "3"})


@pytest.mark.parametrize("family", FAMILIES)
def test_the_bits_are_stocks_and_other_threads_did_some_of_the_work(run, family):
    (ours, seconds), stock = run.value[0][family], run.value[1][family]
    assert ours == stock and seconds > 0.001
    assert sum(isinstance(result, dict) for result in stock) >= 9  # the others are stock's refusals


def test_many_requests_at_once(run):
    assert run.value[2] == run.value[1][FIRST][3:10]


def test_every_check_passes_and_uninstall_ends_the_help(run):
    assert not [record for record in run.records if isinstance(record, Fallback)]
    assert run.value[3] <= 0


def prepare_in_compiled_code():
    """Return the results and the count of graphs. Only Inductor, which would take a minute, is left out."""
    import torch

    torch.compiler.set_stance(force_backend="aot_eager")
    processor = Processor("nemotron_vl", max_model_len=4096)
    found = [digest(processor(images.photograph(*size))) for size in ((400, 300), (1280, 960))]
    found = [{**own, "mm_hashes": None} for own in found]  # they include the checkpoint's folder
    return found, torch._dynamo.utils.counters["stats"]["unique_graphs"], processing.why_foreign(processor.vllms)


@pytest.mark.vllm("newest")
def test_a_processor_that_uses_torch_compile():
    env = {**ENV, "VLM_TP_PATCH_THREADS": "3", "VLM_TP_PATCH_STRICT": "1"}
    stock, ours = (process.call(prepare_in_compiled_code, env={**env, **own}).value for own in (OFF, {}))
    assert ours == stock and stock[1] and "uses torch.compile" in ours[2]


def prepare_one(tp):
    cores.usable = lambda: 10
    processor = Processor("llava")
    runners.engine_config({"model": processor.config.model, "tensor_parallel_size": tp})
    processor(images.photograph(800, 600))


@pytest.mark.parametrize(
    "variables, tp, wanted",
    [
        ({"OMP_NUM_THREADS": ""}, 4, 5),
        ({"OMP_NUM_THREADS": "3"}, 1, 3),
        ({"OMP_NUM_THREADS": "", "VLM_TP_PATCH_THREADS": "1"}, 1, 1),
    ],
)
def test_the_number_of_threads(variables, tp, wanted):
    done = process.call(prepare_one, tp, env={**ENV, "HF_HUB_OFFLINE": "1", **variables})
    assert [record.threads for record in done.records if isinstance(record, Prepared)][-1] == wanted
