"""`verify --model`: a comparison on the user's model, images and engine arguments."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from ...patching.registry import registry
from .. import engine_options, environment, images, process, runners
from ..answers import Prompt
from .comparison import CannotRun, Comparison

MAX_TOKENS = 16


def comparison_of(
    model: str, tp: int, files: Sequence[str], text: str | None, trust: bool, extra: Sequence[str], timeout: float
) -> Comparison:
    try:
        for file in files:
            images.check(file)
    except ValueError as error:
        raise CannotRun(str(error)) from None
    try:
        request = _prepare, model, tp, trust, list(extra), text, [os.path.abspath(file) for file in files]
        finished = process.call(*request, timeout=timeout, on_gpu=environment.gpu_count() >= tp)
    except process.RunFailed as failure:
        raise CannotRun(f"{model}: {str(failure).removeprefix('ValueError: ')}") from failure
    args, prompts, dtype, has_hf = finished.value

    def job(size: int) -> tuple[Any, ...]:
        return runners.generate, {**args, "tensor_parallel_size": size}, prompts, MAX_TOKENS

    options = {
        "dtype": dtype,
        "trust_remote_code": args["trust_remote_code"],
        "processor_kwargs": args.get("mm_processor_kwargs"),
    }
    hf_job = (runners.generate_with_hf, model, options, prompts, MAX_TOKENS) if has_hf else None
    return Comparison(
        *(model, job, hf_job, tp, timeout, (registry.settings.mode,)),
        half_precision=dtype != "float32",
        needs_stock=True,
        is_users=True,
        images=sum(len(prompt.images) for prompt in prompts),
        engine_args=args,
    )


def _prepare(
    model: str, tp: int, trust: bool, extra: list[str], text: str | None, files: list[str]
) -> tuple[dict[str, Any], list[Prompt], str, bool]:
    """Return the engine's arguments, the full prompts, the dtype, and whether transformers implements the model."""
    from transformers import AutoConfig
    from vllm.engine.arg_utils import EngineArgs

    args = {"model": model, "trust_remote_code": trust, **engine_options.parse(extra)}
    fields = {field.name for field in dataclasses.fields(EngineArgs)}
    if len(files) > 1 and "limit_mm_per_prompt" in fields:
        args.setdefault("limit_mm_per_prompt", {"image": len(files)})
    if os.environ.get("VLM_TP_HARNESS_CPU"):
        args.setdefault("dtype", "float32")  # most CPUs are slow in half precision
    config = runners.engine_config(args).model_config
    has_hf = type(config.hf_config).__module__.startswith("transformers.") and not config.quantization
    has_hf = has_hf and runners.hf_class(AutoConfig.from_pretrained(model, trust_remote_code=False)) is not None
    sees = any(hasattr(config.hf_config, name) for name in ("vision_config", "vq_config", "timm_model_ids"))
    pictures: list[list[Any]] = [files]
    if sees and not files and not text:  # text alone would never reach the tower
        pictures = [[images.pattern(640, 480, 0)], [images.pattern(400, 700, 1)]]
    text = text or ("Describe what you see." if pictures[0] else "Once upon a time")
    prompts = [Prompt(_prompt(model, args["trust_remote_code"], text, len(each)), each) for each in pictures]
    _check_size(args, tp)
    return args, prompts, str(config.dtype).removeprefix("torch."), has_hf


def _check_size(args: dict[str, Any], tp: int) -> None:
    """Raise if stock and the shim both refuse `tp`. If only the shim does, the runs report a regression."""
    args = {**args, "tensor_parallel_size": tp}
    try:
        runners.engine_config(args)
    except ValueError as refusal:
        registry.uninstall()
        try:
            runners.engine_config(args)
        except ValueError:
            raise ValueError(f"TP={tp} can't work: {engine_options.refusal_text(refusal)}") from None


def _prompt(model: str, trust: bool, text: str, count: int) -> str:
    """Return `text` if it places the images itself; else the chat template's prompt; else the images, then `text`."""
    from transformers import AutoProcessor

    token = "<image>"
    with contextlib.suppress(ValueError, OSError, AttributeError):  # no processor, or no template
        processor = AutoProcessor.from_pretrained(model, trust_remote_code=trust)
        token = str(getattr(processor, "image_token", token))
        if count and token not in text:
            content = [*[{"type": "image"}] * count, {"type": "text", "text": text}]
            message = [{"role": "user", "content": content}]
            return str(processor.apply_chat_template(message, add_generation_prompt=True, tokenize=False))
    return text if token in text else f"{token}\n" * count + text
