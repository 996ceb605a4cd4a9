"""Counts each rank's work in an engine, at torch's own functions, whatever the shim says of itself.

Each process writes the images that it embeds and the shapes of its matrix products into the folder that WORK names.
"""

import json
import os
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import fixed_rates

# The weights of an attention's and an MLP's first product, in the tiny towers that are not split.
WHOLE_LAYERS = {"deepseek-vl2": {(144, 48), (108, 48)}, "llava-onevision": {(64, 64), (136, 64)}}


class Rank(NamedTuple):
    engine: int
    images: Counter
    weights: set
    lengths: set  # (a weight's shape, the tokens of each item that it met)


def count():
    """From now on, in this process and its forks."""
    from torch.nn import functional

    for name in "linear", "conv2d":
        setattr(functional, name, _counted(getattr(functional, name)))


def _counted(function):
    import torch

    def counted(x, weight, *args, **kwargs):
        folder = Path(os.environ["WORK"])
        if x.dim() > 2 and folder.exists() and torch.is_inference_mode_enabled():  # which a trial is not run in
            # An image is four-dimensional, also when cut into patches.
            images = x.flatten(1).double().sum(1).tolist() if x.dim() == 4 else []
            with open(folder / f"{os.getppid()}-{os.getpid()}", "a") as file:
                print(json.dumps([images, weight.shape, x.shape[-2]]), file=file)
        return function(x, weight, *args, **kwargs)

    return counted


def begin(folder=None):
    """Call it once the engine has started, so that profiling is left out."""
    os.mkdir(folder or os.environ["WORK"])


def generate(engine_args, prompts):
    from vlm_tp_patch.harness import runners

    llm = runners.start_engine(engine_args)
    begin()
    return runners.ask(llm, prompts)


def counting(function, *args):
    fixed_rates.fix(os.environ.get("LINK", "dear"))
    count()
    return function(*args)


def ranks_in(folder):
    found = []
    for file in Path(folder).iterdir():
        images, weights, lengths = zip(*map(json.loads, file.read_text().splitlines()))
        engine, shapes = int(file.name.partition("-")[0]), list(map(tuple, weights))
        found.append(Rank(engine, Counter(sum(images, [])), set(shapes), set(zip(shapes, lengths))))
    return [rank for rank in found if rank.images]


def assert_images_are_shared(folder, size, engines=1, most=0.8):
    """No rank embeds more than `most` of the images that its engine does."""
    ranks = ranks_in(folder)
    assert len(ranks) == size * engines, ranks
    for rank in ranks:
        run_on_all_ranks = Counter()
        for peer in ranks:
            run_on_all_ranks |= peer.images if peer.engine == rank.engine else Counter()
        assert sum(rank.images.values()) <= most * sum(run_on_all_ranks.values()), ranks


def assert_tokens_are_divided(folder, case, size=2):
    """On each rank, the blocks meet whole tiles, and parts of tiles."""
    ranks = ranks_in(folder)
    assert len(ranks) == size, ranks
    for rank in ranks:
        lengths = [length for shape, length in rank.lengths if shape in WHOLE_LAYERS[case]]
        assert min(lengths) <= 1.2 * max(lengths) / size, rank.lengths


def assert_divided(folder, case, mode, size=2):
    if mode == "data":
        return assert_images_are_shared(folder, size)
    ranks, whole = ranks_in(folder), WHOLE_LAYERS[case]
    assert len(ranks) >= size, ranks
    for rank in ranks:
        assert rank.weights.isdisjoint(whole), rank.weights
        assert all(any(own[0] < outputs and own[1] == inputs for own in rank.weights) for outputs, inputs in whole)
