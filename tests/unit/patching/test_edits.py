"""Undoing restores only what is still ours, and a wrapper keeps what it wraps working."""

import functools
import inspect
import itertools
import pickle
import sys
from types import ModuleType

import pytest
import wrapt

from vlm_tp_patch.patching.edits import Edits


def adding(mark):
    return lambda original, *args, **kwargs: original(*args, **kwargs) + mark


def foreign_function(holder, name):
    before = getattr(holder, name)
    setattr(holder, name, functools.wraps(before)(lambda *args: before(*args) + "F"))


def foreign_wrapt(holder, name):
    wrapt.wrap_function_wrapper(holder, name, lambda original, _, args, kwargs: original(*args, **kwargs) + "F")


@pytest.fixture
def model():
    class Model:
        size = 1

        def method(self, text=""):
            return text

        @classmethod
        def of_class(cls):
            return cls.__name__

        @staticmethod
        def static():
            return ""

        @property
        def field(self):
            return vars(self).get("text", "")

        @field.setter
        def field(self, text):
            self.text = text

    return Model


@pytest.fixture
def package(monkeypatch):
    """A module with a function, and another that has imported it by name."""
    home, user = ModuleType("a_package.home"), ModuleType("a_package.user")
    exec("def function(): return ''", vars(home))
    user.function = home.function
    for module in ModuleType("a_package"), home, user:
        monkeypatch.setitem(sys.modules, module.__name__, module)
    return home, user


@pytest.mark.parametrize("order", list(itertools.permutations("abc")), ids="".join)
def test_three_patches_of_one_thing_are_undone_in_any_order(order, model, package):
    class Child(model):
        pass

    home, user = package
    journal, table, stock = [], {}, (dict(vars(model)), dict(vars(Child)), home.function)
    patches = {mark: Edits(mark, journal) for mark in "abc"}
    for mark, edits in patches.items():
        edits.wrap(Child, "static", adding(mark))
        edits.wrap(model, "method", adding(mark))
        edits.wrap(home, "function", adding(mark))
        edits.set(model, "size", mark)
        edits.set_item(table, "key", mark)
    for mark in order:
        left = "".join(patches)
        assert model().method() == Child.static() == home.function() == user.function() == left
        assert model.size == table["key"] == left[-1]
        patches.pop(mark).undo()
    assert (dict(vars(model)), dict(vars(Child)), home.function) == stock and user.function is home.function
    assert journal == [] and table == {}


@pytest.mark.parametrize("foreign", [foreign_function, foreign_wrapt])
def test_a_later_wrapper_of_another_plugin_stays(foreign, model, package):
    (home, user), edits = package, Edits()
    for holder, name in (model, "method"), (home, "function"):
        edits.wrap(holder, name, adding("a"))
        foreign(holder, name)
    assert model().method() == home.function() == "aF"
    edits.undo()
    assert model().method() == home.function() == "F" and user.function() == ""


def test_a_wrapper_of_another_plugin_between_two_of_ours_stays(model):
    journal = []
    inner, outer = Edits("a", journal), Edits("b", journal)
    inner.wrap(model, "method", adding("a"))
    foreign_wrapt(model, "method")
    outer.wrap(model, "method", adding("b"))
    inner.undo()
    assert model().method() == "Fb"
    outer.undo()
    assert model().method() == "F"


def test_a_value_that_someone_changed_later_stays(model):
    edits, table = Edits(), {"key": 1}
    edits.set(model, "size", 2)
    edits.set(model, "new", 2)
    edits.set_item(table, "key", 2)
    model.size = table["key"] = 3
    del model.new
    edits.undo()
    assert model.size == table["key"] == 3


@pytest.mark.parametrize("name", ["method", "of_class", "static"])
def test_what_wrapt_wrapped_before_us_keeps_its_instance(name, model):
    def record(original, instance, args, kwargs):
        seen.append((instance, args))
        return original(*args, **kwargs)

    seen, instance = [], type("Child", (model,), {})()
    wrapt.wrap_function_wrapper(model, name, record)
    theirs, wanted = vars(model)[name], getattr(instance, name)()
    with Edits() as edits:
        edits.wrap(model, name, adding("a"))
        assert getattr(instance, name)() == wanted + "a"
    assert len(seen) == 2 and seen[0] == seen[1] and vars(model)[name] is theirs


def test_a_wrapped_thing_is_still_of_its_kind(model, package):
    edits, (home, _) = Edits(), package
    for name in "method", "of_class", "static", "field":
        edits.wrap(model, name, adding("a"))
    edits.wrap(home, "function", adding("a"))
    instance = model()
    instance.field = "set "
    assert (instance.field, model.of_class(), model.static()) == ("set a", "Modela", "a")
    assert str(inspect.signature(model.method)) == "(self, text='')"
    assert pickle.loads(pickle.dumps(home.function)) is home.function


def test_edits_are_listed_with_owner_and_target(model, package):
    journal = []
    Edits("first", journal).wrap(package[0], "function", adding("a"))
    Edits("second", journal).set(model, "size", 2)
    assert [(edit.owner, edit.target) for edit in journal] == [
        ("first", "a_package.home.function"),
        ("second", f"{__name__}.model.<locals>.Model.size"),
    ]
