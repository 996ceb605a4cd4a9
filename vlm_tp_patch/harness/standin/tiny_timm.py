"""vLLM hard-codes its timm towers. VLM_TP_HARNESS_TINY holds the arguments that shrink them, as JSON."""

import json
import os
from typing import Any

import wrapt


def _create_model(original: Any, _: Any, args: Any, kwargs: Any) -> Any:
    return original(*args, **{**kwargs, **json.loads(os.environ["VLM_TP_HARNESS_TINY"])})


wrapt.register_post_import_hook(lambda timm: wrapt.wrap_function_wrapper(timm, "create_model", _create_model), "timm")
