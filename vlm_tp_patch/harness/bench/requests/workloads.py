"""The built-in workloads, and a user's file as one. Each measures one round, whose length goes by `count`."""

from __future__ import annotations

import math
import os
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from multiprocessing.pool import ThreadPool
from typing import Any, NamedTuple

from ... import environment, serving
from . import request_file, traffic
from .request_file import CHAT, Request
from .session import Encoded, Figures, Session, Timing, p99_ms
from .traffic import Picture

Measure = Callable[[Session, int], Figures]
QUESTION = serving.text_part("What is this?")
SMALL, ORDINARY, LARGE = (448, 448), (1280, 960), (4032, 3024)
SEVERAL, TURNS, TIMED_TURNS = 8, 7, 3
CONCURRENCY, LOAD_FACTOR = 32, 4
DOCUMENT_CONCURRENCY, DOCUMENT_TOKENS = 16, 256
STREAMS, STREAM_TOKENS, IMAGE_INTERVAL = 8, 900, 0.25  # the last in seconds


class Workload(NamedTuple):
    name: str
    title: str
    image: str | None
    measure: Measure | None  # None for `offline`, which has no server
    picture: Picture | None = None
    requests: Sequence[Request] = ()  # of a file


def _fewer(count: int, factor: int) -> int:
    return math.ceil(count / factor)


def _user(session: Session, parts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Return a message with `parts`. A pooling model gets no text, since some take only one or the other."""
    return {"role": "user", "content": [*parts, QUESTION] if session.path == CHAT else list(parts)}


def _requests(session: Session, file: bytes, count: int, images: int = 1, max_tokens: int = 1) -> list[Encoded]:
    parts = map(serving.image_part, traffic.new_images(file, count * images))
    return [session.request([_user(session, list(islice(parts, images)))], max_tokens) for _ in range(count)]


def _needs_generation(session: Session) -> None:
    if session.path != CHAT:
        raise ValueError("this workload needs a model that generates text")


def one_image(picture: Picture, session: Session, count: int, factor: int = 1) -> Figures:
    return session.in_turn(_requests(session, traffic.file_of(picture), _fewer(count, factor)))


def several_images(picture: Picture, session: Session, count: int) -> Figures:
    return session.in_turn(_requests(session, traffic.file_of(picture), _fewer(count, SEVERAL), SEVERAL))


def chat(session: Session, count: int) -> Figures:
    """Time the last turns of a chat in which each turn adds a screenshot."""
    _needs_generation(session)
    messages, requests = [], []
    for file in traffic.new_images(traffic.screenshot(), TURNS):
        messages.append(_user(session, [serving.image_part(file)]))
        requests.append(session.request(messages))
        messages.append({"role": "assistant", "content": "A screen."})
    for request in requests[:-TIMED_TURNS]:
        session.ask(request)
    return session.in_turn(requests[-TIMED_TURNS:])


def video(session: Session, count: int) -> Figures:
    messages = ([_user(session, [traffic.new_video_part()])] for _ in range(_fewer(count, 8)))
    return session.in_turn(list(map(session.request, messages)))


def load(picture: Picture, session: Session, count: int) -> Figures:
    requests = _requests(session, traffic.file_of(picture), LOAD_FACTOR * count)
    rate, timings, in_engine = session.at_once(requests, CONCURRENCY)
    return {"images_per_s": rate, "p99_ms": p99_ms(_first_tokens(timings)), **in_engine}


def in_turn_and_load(picture: Picture, session: Session, count: int) -> Figures:
    in_turn = one_image(picture, session, count)
    return {**load(picture, session, count), **in_turn}


def embedding(picture: Picture, session: Session, count: int) -> Figures:
    if session.path == CHAT:
        raise ValueError("this workload needs a pooling model; vLLM makes one with `--runner pooling`")
    return in_turn_and_load(picture, session, count)


def documents(session: Session, count: int) -> Figures:
    _needs_generation(session)
    requests = _requests(session, traffic.page(), count, max_tokens=min(DOCUMENT_TOKENS, session.max_model_len // 4))
    rate, timings, in_engine = session.at_once(requests, DOCUMENT_CONCURRENCY)
    answers = 1000 * statistics.median(each.done - each.sent for each in timings)
    first = 1000 * statistics.median(_first_tokens(timings))
    return {"images_per_s": rate, "first_token_ms": first, "answer_ms": answers, **in_engine}


def stalls(picture: Picture, session: Session, count: int) -> Figures:
    """Time the gaps between the tokens of running answers, while images arrive."""
    _needs_generation(session)
    requests = _requests(session, traffic.file_of(picture), _fewer(count, 4))
    text = session.request(
        [{"role": "user", "content": "Tell a story."}], min(STREAM_TOKENS, session.max_model_len // 2)
    )
    gaps: list[tuple[float, float]] = []  # each one's start and end
    is_running, is_over = [threading.Event() for _ in range(STREAMS)], threading.Event()

    def stream(has_begun: threading.Event) -> None:
        try:
            while not is_over.is_set():
                last = None
                for moment in session.tokens(text):
                    gaps.extend([(last, moment)] if last else [])
                    last = moment
                    has_begun.set()
                    if is_over.is_set():
                        break
        finally:
            has_begun.set()

    with ThreadPool(STREAMS) as pool:
        streams, timings = [pool.apply_async(stream, [event]) for event in is_running], []
        try:
            for event in is_running:
                event.wait()
            start = time.monotonic()
            for request in requests:
                time.sleep(IMAGE_INTERVAL)
                timings.append(session.ask(request))
        finally:
            is_over.set()
        for each in streams:
            each.get()
    lengths = [end - begin for begin, end in gaps if end > start]
    during = ([end - begin for begin, end in gaps if begin < each.done and end > each.sent] for each in timings)
    longest = [max(each) for each in during if each]
    if not longest:
        raise ValueError("no answer was running while the images arrived")
    figures = {"stall_ms": longest, "gap_ms": lengths, "first_token_ms": _first_tokens(timings)}
    return {**{name: 1000 * statistics.median(each) for name, each in figures.items()}, "gap_p99_ms": p99_ms(lengths)}


def from_file(requests: Sequence[Request], session: Session, count: int) -> Figures:
    """Send the first `count` requests in turn, and then all of them at once."""
    is_chat, is_ours = requests[0].path == CHAT, session.stage_file is not None
    changes: dict[str, Any] = {"stream": True} if is_chat else {}
    if is_chat and is_ours and not environment.gpu_count():  # the stand-in only decodes greedily
        changes["temperature"] = 0

    def renewed(some: Sequence[Request]) -> list[Encoded]:
        fresh = request_file.renewed(some, with_cache_salt=is_chat and (not is_ours or environment.release() >= (0, 9)))
        return [session.encode(each._replace(body={**each.body, **changes})) for each in fresh]

    figures = session.in_turn(renewed(requests[:count]))
    rate, timings, _ = session.at_once(renewed(requests), CONCURRENCY)
    return {**figures, "requests_per_s": rate, "p99_ms": p99_ms(_first_tokens(timings))}


def _first_tokens(timings: Sequence[Timing]) -> list[float]:
    return [each.first_token - each.sent for each in timings]


# Name -> its title and its measure, which takes the picture first.
WITH_A_PICTURE: dict[str, tuple[str, Any]] = {
    "default": ("{}", in_turn_and_load),
    "ordinary": ("one {} image", one_image),
    "several": (f"{SEVERAL} images of {{}}", several_images),
    "load": (f"{{}}, {CONCURRENCY} at once", load),
    "stalls": (f"{STREAMS} running answers, and images of {{}}", stalls),
    "embedding": ("embedding {}", embedding),
    "offline": ("LLM.generate, {}", None),
}
OTHERS: dict[str, tuple[str, Picture | None, Measure]] = {
    "small": ("one 448x448 image", SMALL, partial(one_image, SMALL)),
    "large": ("one 4032x3024 image", LARGE, partial(one_image, LARGE, factor=8)),
    "chat": (f"turns {TURNS - TIMED_TURNS + 1} to {TURNS} of a chat with screenshots", None, chat),
    "video": ("10 s of 720p video", None, video),
    "documents": (f"pages with long answers, {DOCUMENT_CONCURRENCY} at once", None, documents),
}


def named(names: Sequence[str], pictures: Sequence[Picture]) -> list[Workload]:
    """Return the built-in workloads and files of these `names`. Raises ValueError for a bad name or file."""
    names, found = list(dict.fromkeys(names)) or ["default"], []
    for name in names:
        if name in WITH_A_PICTURE:
            title, measure = WITH_A_PICTURE[name]
            for picture in pictures or [ORDINARY]:
                image = traffic.name_of(picture)
                bound = measure and partial(measure, picture)
                found.append(Workload(name, title.format(os.path.basename(image)), image, bound, picture))
        elif name in OTHERS:
            title, size, measure = OTHERS[name]
            found.append(Workload(name, title, traffic.name_of(size) if size else None, measure))
        elif os.path.exists(name):
            requests = request_file.read(name)
            found.append(Workload(name, os.path.basename(name), None, partial(from_file, requests), requests=requests))
        else:
            raise ValueError(f"workload {name!r} is no file, and none of: {', '.join([*WITH_A_PICTURE, *OTHERS])}")
    if pictures and WITH_A_PICTURE.keys().isdisjoint(names):
        raise ValueError(f"--image and --size are for the workloads {', '.join(WITH_A_PICTURE)}")
    return found
