"""vLLM's processors, recorded in the front end and replayed in a worker, give the encoder stock's bits."""

import tracemalloc

import pytest
from faults import inject
from outcomes import digest
from processors import ENV, Processor, in_the_worker
from recorded_families import CASES, assert_same, compare_all

from vlm_tp_patch.harness import images, process
from vlm_tp_patch.telemetry.records import Fallback, TookShortcut

pytestmark = pytest.mark.vllm("newest", "0.35")
STRICT = {**ENV, "VLM_TP_PATCH_THREADS": "2", "VLM_TP_PATCH_STRICT": "1"}


@pytest.fixture(scope="module")
def families():
    return process.call(compare_all, CASES, env=STRICT, timeout=600)


@pytest.mark.parametrize("case", CASES)
def test_the_bits_are_stocks_and_fewer_bytes_travel(families, case):
    assert_same(*families.value[case])


def test_every_check_passes_and_the_worker_does_the_work(families):
    assert not [record for record in families.records if isinstance(record, Fallback)]
    assert families.records.count(TookShortcut("gpu_preprocessing")) > 5 * len(CASES)


def counted(holder, name):
    calls, stock = [], getattr(holder, name)
    setattr(holder, name, lambda *args, **kwargs: (calls.append(kwargs), stock(*args, **kwargs))[1])
    return calls


def _calls_of_the_processor():
    processor = Processor("qwen3_vl")
    processor.start_recording()
    calls, counts = counted(type(processor.vllms.info.get_hf_processor()), "__call__"), []
    for seed, (size, options) in enumerate(
        [((1280, 960), {})] * 2 + [((1280, 960), {"max_pixels": 99999})] + [((300, 200), {})] * 3
    ):
        image = images.photograph(*size, seed)
        wanted, _ = in_the_worker(processor(image, **options)), calls.clear()
        assert digest(in_the_worker(processor.recorded(image, **options))[0]) == digest(wanted[0])
        counts.append([call.get("text") is not None for call in calls])
    return counts


def test_a_size_is_recorded_once_and_without_the_dummy_text():
    """A small image is recorded only when its size comes again."""
    assert process.call(_calls_of_the_processor, env=STRICT).value == [[False], [], [False], [True], [False], []]


def _odd_requests():
    processor = Processor("qwen3_vl")
    recorder, bad_exif = processor.start_recording(), images.photograph(1300, 900).copy()
    many = [images.photograph(211, 199).resize((300 + number, 250)) for number in range(16)]
    processor.recorded(*many)
    is_recorded_at_once = recorder.has_recorded
    bad_exif.info["exif"] = b"Exif\0\0garbage!"
    return is_recorded_at_once, digest(processor.recorded(bad_exif.copy())) == digest(processor(bad_exif))


def test_many_small_images_wait_for_a_second_time_and_bad_exif_is_no_error():
    assert process.call(_odd_requests, env=STRICT).value == (False, True)


def _with_another_processor(change):
    import torch

    processor = Processor("gemma3")
    kind = type(processor.vllms.info.get_hf_processor().image_processor)
    stock, image = kind.resize, images.photograph(1280, 960)

    def resize(self, image, *args, **kwargs):
        is_real = type(image) is torch.Tensor
        if change == "reads a value" or (change == "reads a wide image" and image.shape[-1] > 1000):
            image = image.clamp(max=image.max() - 9)
        return stock(self, image.flip(-1) if change == "tells the stand-in" and is_real else image, *args, **kwargs)

    kind.resize = resize
    if change == "is remote":
        kind.__module__ = "transformers_modules.own"
    is_recorded = bool(processor.start_recording())
    return is_recorded, digest(processor.recorded(image)) == digest(processor(image))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("reads a value", "because it uses aten.max.default on pixels"),
        ("tells the stand-in", "because the recording does not give stock's outputs"),
        ("is remote", "because Gemma3ImageProcessor is remote code"),
        ("reads a wide image", ""),
    ],
)
def test_what_cannot_be_recorded_gets_real_pixels(change, reason):
    finished = process.call(_with_another_processor, change, env=STRICT)
    assert finished.value == (not reason, True) and reason in finished.log


def _with_the_pil_backend():
    return Processor("gemma3", mm_processor_kwargs={"backend": "pil"}).start_recording()


def test_the_log_says_why_the_pil_backend_is_not_recorded():
    finished = process.call(_with_the_pil_backend, env=ENV)
    assert finished.value is None and "because it reads the pixels as bytes or as a numpy array" in finished.log


def _with_an_error(place):
    processor, image = Processor("qwen2_5_vl"), images.photograph(1280, 960)
    wanted = digest(in_the_worker(processor(image))[0])
    processor.start_recording()
    inject(place)
    return [digest(in_the_worker(processor.recorded(image))[0]) == wanted for _ in range(2)]


@pytest.mark.parametrize(
    ("patch", "place"),
    [
        ("gpu-preprocessing-client", "preprocess/recording/plan.py:Plan.outputs"),
        ("gpu-preprocessing-client", "preprocess/recording/plan.py:detach_item"),
        ("gpu-preprocessing", "preprocess/replay/device.py:replay"),
    ],
)
def test_an_error_of_ours_leaves_the_request_served(patch, place):
    finished = process.call(_with_an_error, place, env=ENV)
    assert finished.value == [True, True] and f"patch {patch} is failed" in finished.log


def _through_a_clients_codec():
    import msgspec
    from vllm.entrypoints.scale_out.token_in_token_out import mm_serde
    from vllm.multimodal.cache.base import MultiModalCache
    from vllm.v1.serial_utils import MsgpackEncoder

    from vlm_tp_patch.integration.worker.pixel_transport import trust

    processor, image = Processor("qwen2_5_vl"), images.photograph(1280, 960)
    processor.start_recording()
    stock, ours = (call(image)["mm_kwargs"]["image"][0] for call in (processor, processor.recorded))
    assert MultiModalCache.get_item_size(ours) == MultiModalCache.get_item_size(stock)
    trust(engines := MsgpackEncoder(size_threshold=2**62))
    (forged,) = engines.encode(ours)
    assert b"resize" in forged
    with pytest.raises(msgspec.ValidationError):
        mm_serde._decoder.decode(forged)
    return mm_serde.encode_mm_kwargs_item(ours) == mm_serde.encode_mm_kwargs_item(stock)


def test_a_client_gets_pixels_and_cannot_send_a_program():
    assert process.call(_through_a_clients_codec, env=STRICT).value


def _cost_of(counts):
    """Return the Python calls and the peak of memory for so many images. torch's own memory is not seen."""
    import cProfile
    import pstats

    from vlm_tp_patch.integration.frontend import recorder

    processor, recorder.MIN_PIXELS = Processor("qwen2_5_vl"), 0
    processor.start_recording()
    for count in counts:
        pictures = [images.photograph(211, 199).resize((600 + number, 500)) for number in range(count)]
        tracemalloc.start()
        (profile := cProfile.Profile()).runcall(lambda: in_the_worker(processor.recorded(*pictures)))  # noqa: B023
        yield pstats.Stats(profile).total_calls, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()


def _costs():
    return list(_cost_of([5, 4, 40]))[1:]


def test_ten_times_the_images_cost_ten_times_as_much():
    few, many = process.call(_costs, env=STRICT).value
    assert all(ten <= 11 * one for one, ten in zip(few, many))
