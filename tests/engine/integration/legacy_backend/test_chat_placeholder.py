"""The placeholder that the added image support gives vLLM's chat front end."""

import contextvars

import pytest
from support import call, engine_args

from vlm_tp_patch.harness import runners
from vlm_tp_patch.harness.images import pattern


def _placeholders(args):
    from vllm.entrypoints.chat_utils import MultiModalItemTracker

    tracker = MultiModalItemTracker(runners.engine_config(args).model_config, None)
    own = contextvars.Context().run(tracker.add, "image", pattern(50, 50, 0))
    return own, contextvars.Context().run(tracker.model_cls.get_placeholder_str, "image", 1)


@pytest.mark.vllm("0.9.2")
def test_a_request_gets_its_models_placeholder_and_leaves_none_for_others():
    assert call("pixtral", _placeholders, engine_args("pixtral")).value == ("<image>", None)
