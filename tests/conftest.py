import os
from pathlib import Path

import pytest

from vlm_tp_patch.harness import RunFailed, environment
from vlm_tp_patch.harness.causes import cause
from vlm_tp_patch.patching.modules import NEWEST_TESTED

os.environ.update({name: value for name, value in environment.QUIET.items() if "HARNESS" not in name})
NEWEST = ".".join(map(str, NEWEST_TESTED))
ENGINE_TESTS = Path(__file__).parent / "engine"
OLD_LIBRARIES = {"0.5.4": "old_timm", "0.9.2": "old_transformers"}


def pytest_addoption(parser):
    parser.addoption("--each-test-once", action="store_true", help="beside vLLM, leave out the tests that need none")
    parser.addoption(
        "--part", default="", choices=("", "integration", "others"), help="engine/integration/, or the rest"
    )
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")


def pytest_ignore_collect(collection_path, config):
    """A file with no test for this release is not even imported: it may name models that older libraries lack."""
    installed = environment.version("vllm")
    if installed and config.getoption("--each-test-once") and collection_path.match("test_*.py"):
        has_one = installed in OLD_LIBRARIES and OLD_LIBRARIES[installed] in collection_path.read_text()
        return None if has_one or ENGINE_TESTS in collection_path.parents else True


def pytest_collection_modifyitems(config, items):
    """A test in engine/ belongs to some vLLM releases, and is deselected beside others. Only GPU tests are skipped."""
    installed = environment.version("vllm") or "none"

    def belongs(item):
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            return False
        part = "integration" if ENGINE_TESTS / "integration" in item.path.parents else "others"
        if config.getoption("--part") not in ("", part):
            return False
        if ENGINE_TESTS in item.path.parents:
            marker = item.get_closest_marker("vllm")
            return installed.startswith(
                tuple(r.replace("newest", NEWEST) for r in (marker.args if marker else [NEWEST]))
            )
        if installed == "none" or not config.getoption("--each-test-once"):
            return True
        return installed in OLD_LIBRARIES and item.get_closest_marker(OLD_LIBRARIES[installed])

    config.hook.pytest_deselected(items=[item for item in items if not belongs(item)])
    items[:] = filter(belongs, items)
    for item in items:
        if item.get_closest_marker("gpu") and not environment.gpu_count():
            item.add_marker(pytest.mark.skip(reason="no GPU"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    report = yield
    if call.excinfo and isinstance(call.excinfo.value, RunFailed):
        report.sections.append((cause(call.excinfo.value), call.excinfo.value.log[-40000:]))
    return report
