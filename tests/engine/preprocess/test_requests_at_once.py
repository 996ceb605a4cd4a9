"""vLLM's renderer, as a server calls it, with requests that overlap and files that come again. There is no engine."""

import asyncio
import dataclasses
import gc
import io
import os
import random
import tarfile
import threading
import time
import tracemalloc
import weakref

import pytest
from faults import inject
from outcomes import digest, part, short_video
from PIL import Image, ImageFile
from processors import ENV, Processor

from vlm_tp_patch.harness import environment, process, runners, serving
from vlm_tp_patch.harness.bench.requests import traffic

pytestmark = pytest.mark.vllm("newest", "0.35")
ON = {**ENV, "HF_HUB_OFFLINE": "1", "VLM_TP_PATCH_THREADS": "3"}
STRICT = {**ON, "VLM_TP_PATCH_STRICT": "1"}
TEMPLATE = "{{ messages[0].content }}"


class FrontEnd:
    """`processed` has the size of each image that went to the processor, and `decoded` each decoded file's kind."""

    def __init__(self, **args):
        from vllm.multimodal import video
        from vllm.multimodal.cache.factories import engine_receiver_cache_from_config
        from vllm.multimodal.media import image
        from vllm.renderers.registry import renderer_from_config

        config = runners.engine_config({"model": Processor("qwen3_vl").config.model, "max_model_len": 32768, **args})
        self.renderer, self.engines_cache = renderer_from_config(config), engine_receiver_cache_from_config(config)
        self.processed, self.decoded, self.before_processing = [], [], lambda size: None
        self._spy(type(self.renderer.mm_processor.info.get_hf_processor()), "__call__", self._process)
        self._spy(image, "open_image", lambda *_: self.decoded.append("image"))
        self._spy(video.VideoBackend, "load_bytes", lambda *_, **__: self.decoded.append("video"))

    @staticmethod
    def _spy(holder, name, note):
        stock = getattr(holder, name)
        setattr(holder, name, lambda *args, **kwargs: (note(*args, **kwargs), stock(*args, **kwargs))[1])

    def _process(self, _, images=(), **__):
        for image in images:
            self.processed.append(image.size)
            self.before_processing(image.size)

    async def render(self, *conversations, **params):
        """Return each prompt's hashes and tensors, as the engine has them after asking its mirror of the cache."""
        from vllm.renderers.params import ChatParams

        messages = [[{"role": "user", "content": list(parts)}] for parts in conversations]
        params = ChatParams(chat_template=TEMPLATE, chat_template_kwargs={"tokenize": False}, **params)
        _, prompts = await self.renderer.render_chat_async(messages, params)
        return [self._receive(prompt) for prompt in prompts]

    def _receive(self, prompt):
        pairs = [pair for kind, items in prompt["mm_kwargs"].items() for pair in zip(items, prompt["mm_hashes"][kind])]
        for item, mm_hash in pairs if self.engines_cache else ():
            self.engines_cache.touch_receiver_cache_item(mm_hash, item)
        items = [self.engines_cache.get_and_update_item(*pair) if self.engines_cache else pair[0] for pair in pairs]
        return [mm_hash for _, mm_hash in pairs], digest([item.get_data() for item in items])


def run(scenario, *args, env=STRICT):
    return process.call(_run, scenario, *args, env=env)


def _run(scenario, *args):
    return asyncio.run(scenario(*args))


async def behind_a_page(patience):
    front_end, has_begun, may_end = FrontEnd(), threading.Event(), threading.Event()
    front_end.before_processing = lambda size: size == (1240, 1754) and (has_begun.set(), may_end.wait(30))
    page = asyncio.ensure_future(front_end.render([part(0, (1240, 1754))]))
    await asyncio.to_thread(has_begun.wait, 30)
    others = [asyncio.ensure_future(front_end.render([part(1, size)])) for size in ((64, 64), (900, 700))]
    done, _ = await asyncio.wait(others, timeout=patience)
    may_end.set()
    await asyncio.gather(page, *others)
    return len(done), len(front_end.processed)


@pytest.mark.parametrize(("env", "overtaking"), [(STRICT, 2), ({**ON, "VLM_TP_PATCH_THREADS": "1"}, 0)])
def test_no_request_waits_behind_anothers_image(env, overtaking):
    assert run(behind_a_page, 20 if overtaking else 1, env=env).value == (overtaking, 3)


async def burst(cache_gb):
    """Return whether each request got what it gets alone, and how many images were processed for the burst."""
    front_end, chance = FrontEnd(mm_processor_cache_gb=cache_gb), random.Random(0)
    parts = [part(seed, chance.choice([(640, 480), (96, 64), (900, 500)])) for seed in range(10)]
    requests = [chance.choices(parts, k=chance.randint(1, 3)) for _ in range(60)]
    found = await asyncio.gather(*map(front_end.render, requests))
    count = len(front_end.processed)
    return found == [await front_end.render(request) for request in requests], count


@pytest.mark.parametrize("cache_gb", [0.006, 0])
def test_a_burst_keeps_a_tiny_cache_and_its_mirror_alike(cache_gb):
    is_same, processed = run(burst, cache_gb).value
    assert is_same and processed > 10  # so some were evicted


async def one_image_in_many_requests():
    front_end, shared = FrontEnd(), part(0)
    await asyncio.gather(*(front_end.render([shared]) for _ in range(12)))
    slow, quick = [part(1, (1240, 1754)), part(2)], [part(2)]
    together = await front_end.render(slow, quick)  # they are sent in this order, whichever is ready first
    return len(front_end.processed), together[0][1][1] == together[1][1][0]


def test_an_image_that_several_requests_bring_is_processed_once():
    assert run(one_image_in_many_requests).value == (3, True)


async def with_a_uuid_alone():
    front_end, has_begun, may_end = FrontEnd(), threading.Event(), threading.Event()
    front_end.before_processing = lambda size: size == (640, 480) and (has_begun.set(), may_end.wait(30))
    first = asyncio.ensure_future(front_end.render([{**part(0), "uuid": "page"}]))
    await asyncio.to_thread(has_begun.wait, 30)
    stand_ins = {"type": "image_url", "image_url": None}, part(2, (64, 64))
    later = [asyncio.ensure_future(front_end.render([{**each, "uuid": "page"}])) for each in stand_ins]
    await front_end.render([{**part(1, (900, 700)), "uuid": "another"}])
    await asyncio.wait(later, timeout=0.5)
    may_end.set()
    return await asyncio.gather(*later) == [await first] * 2, front_end.processed


def test_a_uuid_alone_or_with_a_thumbnail_does_not_overtake_its_image():
    assert run(with_a_uuid_alone).value == (True, [(640, 480), (900, 700)])


async def sharing_a_truncated_image():
    """Return the most threads that were reading it at once."""
    front_end, reading, at_once = FrontEnd(), set(), []
    image = Image.open(io.BytesIO(traffic.file_of((900, 700))[:-2000]))

    def load(stock=image.load):
        reading.add(threading.get_ident()), time.sleep(0.05), at_once.append(len(reading))
        try:
            return stock()
        finally:
            reading.discard(threading.get_ident())

    image.load = load
    errors = await asyncio.gather(*(front_end.render([{"image_pil": image}]) for _ in range(3)), return_exceptions=True)
    return max(at_once), ["truncated" in str(error) for error in errors]


def test_a_truncated_image_is_refused_in_every_prompt_that_shares_it():
    assert run(sharing_a_truncated_image).value == (1, [True] * 3)


class SlowFile(io.BytesIO):
    def seek(self, *args):
        position, _ = super().seek(*args), time.sleep(0.002)
        return position


async def from_one_tar_file():
    with tarfile.open(fileobj=(file := SlowFile()), mode="w") as archive:
        for number, content in enumerate(traffic.new_images(traffic.file_of((900, 700)), 6)):
            (member := tarfile.TarInfo(str(number))).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    front_end, _ = FrontEnd(), file.seek(0)
    with tarfile.open(fileobj=file) as archive:
        first, second = ([[{"image_pil": Image.open(archive.extractfile(m))}] for m in archive] for _ in "12")
        return await asyncio.gather(*map(front_end.render, first)) == [await front_end.render(each) for each in second]


def test_images_that_share_an_open_file_are_read_in_turn():
    assert run(from_one_tar_file).value


async def tokenizers_in_use():
    front_end, in_use = FrontEnd(), set()
    plain_class, stock = (kind := type(front_end.renderer.tokenizer).__bases__[0].__bases__[0]), kind.__call__
    at_once = []

    def slowly(tokenizer, *args, **kwargs):
        if threading.current_thread().name.startswith("vlm_tp_patch"):
            in_use.add(id(tokenizer)), time.sleep(0.3), at_once.append(len(in_use)), in_use.discard(id(tokenizer))
        return stock(tokenizer, *args, **kwargs)

    plain_class.__call__ = slowly
    await asyncio.gather(*(front_end.render([part(seed)]) for seed in range(3)))
    return at_once


def test_our_threads_make_vllm_copy_no_more_tokenizers():
    assert run(tokenizers_in_use).value == [1, 1, 1]


async def refused():
    from vlm_tp_patch.integration.frontend.look_ahead import Request

    request, image = Request({}), Image.new("RGB", (9, 9))
    alive, request.is_first_run, _ = weakref.ref(image), True, gc.disable()
    with pytest.raises(TypeError):
        request.call("parse_mm_data", int, image)
    del image
    request.finish()
    return alive() is None


def test_a_refused_image_is_freed_at_once():
    assert run(refused).value


async def aborted():
    front_end, has_begun, may_end = FrontEnd(), threading.Event(), threading.Event()
    front_end.before_processing = lambda size: (has_begun.set(), may_end.wait(30))
    first = asyncio.ensure_future(front_end.render([part(0)]))
    await asyncio.to_thread(has_begun.wait, 30)
    second = asyncio.ensure_future(front_end.render([part(0)]))
    await asyncio.sleep(0.3)
    first.cancel(), may_end.set()
    return await second == await front_end.render([part(0)]), vars(front_end.renderer)["_vlm_tp_concurrency"].claims


def test_an_aborted_request_has_not_touched_the_cache():
    assert run(aborted).value == (True, {})


async def chat():
    """Return each step's outcome, and what it decoded."""
    front_end, steps = FrontEnd(), []
    shots, clip = [part(seed, kind=kind) for seed, kind in enumerate(["PNG", "JPEG", "WEBP", "GIF"])], short_video()

    async def step(parts, **params):
        front_end.decoded.clear()
        try:
            ((hashes, tensors),) = await front_end.render(parts, **params)
            steps.append(((hashes, tensors), sorted(front_end.decoded)))
        except Exception as error:
            steps.append((str(error).partition(" at 0x")[0], None))

    for turn in range(1, 5):
        await step(shots[:turn])
    await step([clip]), await step([clip, shots[0]])
    await step([clip], media_io_kwargs={"video": {"num_frames": 4}})
    await step(shots[:1], media_io_kwargs={"image": {"rgba_background_color": [0, 0, 0]}})
    await front_end.renderer.clear_mm_cache_async()
    await step([*shots, clip])
    await step(shots * 3)  # past the request's budget
    for _ in range(2):
        await step([serving.image_part(traffic.file_of((640, 480))[:-2000])])
    return steps


def _both_sides():
    import vlm_tp_patch

    ours = asyncio.run(chat())
    vlm_tp_patch.uninstall()
    return ours, asyncio.run(chat())


def test_a_known_file_is_decoded_only_if_the_cache_lacks_it():
    env = {**STRICT, "VLLM_MAX_MEDIA_REQUEST_DECODE_BYTES": str(640 * 480 * 4 * 10)}
    ours, stock = process.call(_both_sides, env=env).value
    assert [outcome for outcome, _ in ours] == [outcome for outcome, _ in stock]
    image, video = ["image"], ["video"]
    assert [decoded for _, decoded in ours] == [
        *[image] * 4,
        video,
        [],
        video,
        image,
        image * 4 + video,
        *[None] * 3,
    ]
    assert stock[3][1] == image * 4


def chats_loader():
    from vllm.multimodal.media.base import MediaDecodedBudget
    from vllm.multimodal.media.image import ImageMediaIO

    return ImageMediaIO(decoded_budget=MediaDecodedBudget())


def _with_a_setting_changed():
    from vllm.multimodal.utils import fetch_image

    whole, load, _ = traffic.file_of((640, 480)), chats_loader().load_bytes, FrontEnd()
    for holder, name, value, file, words in [
        (vars(ImageFile), "LOAD_TRUNCATED_IMAGES", False, whole[:-2000], "truncated"),
        (vars(Image), "MAX_IMAGE_PIXELS", 1000, whole, "exceeds limit"),
        (os.environ, "VLLM_MAX_IMAGE_PIXELS", "1000", whole, "exceed the maximum"),
    ]:
        ImageFile.LOAD_TRUNCATED_IMAGES = True
        assert load(file).size and "media" not in vars(again := load(file))
        assert dataclasses.replace(again).size == (640, 480)
        with pytest.MonkeyPatch.context() as settings, pytest.raises(ValueError, match=words):
            settings.setitem(holder, name, value), load(file)
    return [type(fetch_image(serving.image_part(whole)["image_url"]["url"])).__name__ for _ in range(2)]


def test_a_known_file_meets_the_current_limits_and_users_get_vllms_own_objects():
    assert process.call(_with_a_setting_changed, env=STRICT).value == ["MediaWithBytes"] * 2


async def decoded_in_the_loop():
    """vLLM does so for models that take vision chunks."""
    found, _ = [], FrontEnd()
    for _ in range(3):
        loaded = await asyncio.to_thread(chats_loader().load_bytes, traffic.file_of((64, 64)))
        found.append(("media" in vars(loaded), loaded.media.size))
    return found


def test_files_are_decoded_early_again_once_the_event_loop_has_had_to():
    finished = run(decoded_in_the_loop)
    assert [is_early for is_early, _ in finished.value] == [True, False, True] and "event loop" in finished.log


async def without_a_cache():
    front_end, threads = FrontEnd(mm_processor_cache_gb=0), []
    from vllm.multimodal.media import image

    front_end._spy(image, "open_image", lambda *_: threads.append(threading.current_thread().name.rpartition("_")[0]))
    for _ in range(3):
        await front_end.render([part(0)])
    return [name == threads[0] for name in threads]


def test_without_a_cache_files_go_back_to_the_media_threads():
    assert run(without_a_cache).value == [True, False, True]


async def held_for_videos():
    from vllm.multimodal.media import VideoMediaIO

    from vlm_tp_patch.integration.frontend import decode_once

    FrontEnd(), short_video()
    file, loader = (environment.scratch() / "clip.mp4").read_bytes(), "nemotron_vl"
    tracemalloc.start()
    for number in range(24):
        padding = (8 << 20).to_bytes(4, "big") + b"free" + bytes([number]) * ((8 << 20) - 8)
        VideoMediaIO(chats_loader(), video_backend=loader).load_bytes(file + padding)
    return tracemalloc.get_traced_memory()[0] / decode_once.MAX_BYTES


def test_a_loader_that_keeps_the_file_does_not_fill_the_memory():
    assert 0.5 < run(held_for_videos).value < 1.15


async def with_an_error(place):
    front_end = FrontEnd(mm_processor_cache_gb=0)
    wanted = await front_end.render([part(0)])
    inject(place)
    return [await front_end.render([part(0)]) == wanted for _ in range(2)]


@pytest.mark.parametrize(
    ("patch", "place"),
    [
        ("concurrent-preprocessing", "integration/frontend/look_ahead.py:Request.run_ahead"),
        ("decode-once", "integration/frontend/decode_once.py:_options"),
    ],
)
def test_an_error_of_ours_leaves_the_request_served(patch, place):
    finished = run(with_an_error, place, env=ON)
    assert finished.value == [True, True] and f"patch {patch} is failed" in finished.log
