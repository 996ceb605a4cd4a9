"""The stages of model building run in their declared order, and each can be rolled back alone."""

import sys
from types import ModuleType, SimpleNamespace

import pytest

from vlm_tp_patch.integration.catalog import PATCHES
from vlm_tp_patch.integration.model_build import rebuild
from vlm_tp_patch.integration.model_build.stages import ORDER, add_stage
from vlm_tp_patch.patching.edits import Edits
from vlm_tp_patch.patching.registry import registry

CONFIG = SimpleNamespace(model_config="stock")


@pytest.fixture
def loader(monkeypatch):
    """A loader whose model is a list: the config that it was built from, and then each stage that it passed."""
    module = ModuleType("a_loader")
    module.initialize_model = lambda vllm_config, *, model_config=None: [model_config or vllm_config.model_config]
    module.get_model_architecture = lambda _: (list, "")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setattr(registry, "lasting", Edits())
    return module


@pytest.fixture
def patches():
    edits = {name: Edits(name) for name in ORDER}
    yield edits
    for patch in edits.values():
        patch.undo()


def signing(name):
    return lambda build, proceed: [*proceed(), name]


def test_every_patch_of_model_building_has_a_place():
    targets = next(patch.targets for patch in PATCHES if patch.name == "load-check")
    assert sorted(ORDER) == sorted(patch.name for patch in PATCHES if patch.targets == targets)


def test_stages_keep_their_order_and_leave_one_by_one(loader, patches):
    stock, left = loader.initialize_model, list(ORDER)
    for name in sorted(ORDER):
        add_stage(loader, patches[name], signing(name))
    assert loader.initialize_model.__wrapped__ is stock
    for name in sorted(ORDER):
        assert loader.initialize_model(CONFIG) == ["stock", *reversed(left)]
        patches[name].undo()
        left.remove(name)
    registry.lasting.undo()
    assert loader.initialize_model is stock


def test_a_stage_that_an_outer_one_rolls_back_does_not_run(loader, patches):
    add_stage(loader, patches["load-check"], lambda build, proceed: patches["own-towers"].undo() or proceed())
    add_stage(loader, patches["own-towers"], signing("own-towers"))
    assert loader.initialize_model(CONFIG) == ["stock"]


def test_only_optional_stages_are_left_out_of_a_stock_build(loader, patches):
    add_stage(loader, patches["act-order-check"], signing("needed"))
    add_stage(loader, patches["own-towers"], signing("optional"), optional=True)
    assert loader.initialize_model(CONFIG) == ["stock", "optional", "needed"]
    with rebuild.as_stock():
        assert loader.initialize_model(CONFIG) == ["stock", "needed"]


@pytest.mark.parametrize("options", [{}, {"model_config": "stock"}])
def test_a_changed_config_reaches_inner_stages_only(loader, patches, options):
    def report(build, proceed):
        return [*proceed(), build.config.get("model_config")]

    add_stage(loader, patches["load-check"], report)
    add_stage(
        loader, patches["head-padding-build"], lambda build, proceed: proceed(build.with_configs(model_config="padded"))
    )
    add_stage(loader, patches["own-towers"], report)
    assert loader.initialize_model(CONFIG, **options) == ["padded", "padded", "stock"]
