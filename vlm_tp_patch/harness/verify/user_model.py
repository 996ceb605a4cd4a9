"""`verify --model`: a comparison on the user's model, files and engine arguments."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...patching.registry import registry
from .. import engine_options, environment, images, process, runners, video_files
from ..answers import Prompt
from . import user_prompts
from .comparison import CannotRun, Comparison

MAX_TOKENS = 16


class Request(NamedTuple):
    """What the user asked for."""

    model: str
    tp: int = 2
    extra: Sequence[str] = ()  # vLLM's arguments
    text: str | None = None
    images: Sequence[str] = ()
    videos: Sequence[str] = ()
    max_tokens: int | None = None
    trust_remote_code: bool = False


class Prepared(NamedTuple):
    """What vLLM and the model's processor make of a request."""

    engine_args: dict[str, Any]
    prompts: list[Prompt]
    dtype: str
    max_model_len: int
    is_pooling: bool
    has_hf: bool  # transformers can give the reference


def comparison_of(request: Request, timeout: float) -> Comparison:
    """Set up the runs, or raise CannotRun. No engine starts here."""
    try:
        for file in request.images:
            images.check(file)
        for file in request.videos:
            video_files.check(file)
    except ValueError as error:
        raise CannotRun(str(error)) from None
    try:
        finished = process.call(_prepare, request, timeout=timeout, on_gpu=environment.gpu_count() >= request.tp)
    except process.RunFailed as failure:
        raise CannotRun(f"{request.model}: {str(failure).removeprefix('ValueError: ')}") from failure
    args, prompts, dtype, max_model_len, is_pooling, has_hf = finished.value
    max_tokens = request.max_tokens or MAX_TOKENS

    def job(size: int, **changes: Any) -> tuple[Any, ...]:
        sized = {**args, "tensor_parallel_size": size, **changes}
        return (runners.pool, sized, prompts) if is_pooling else (runners.generate, sized, prompts, max_tokens)

    options = {
        "dtype": dtype,
        "trust_remote_code": args["trust_remote_code"],
        "processor_kwargs": args.get("mm_processor_kwargs"),
    }
    hf_job = (runners.generate_with_hf, request.model, options, prompts, max_tokens, max_model_len) if has_hf else None
    return Comparison(
        *(request.model, job, hf_job, request.tp, timeout, (registry.settings.mode,)),
        half_precision=dtype != "float32",
        needs_stock=True,
        is_users=True,
        images=sum(len(prompt.images) for prompt in prompts),
        engine_args=args,
        videos=sum(len(prompt.videos) for prompt in prompts),
        is_pooling=is_pooling,
        float32_job=job(1, dtype="float32") if is_pooling and dtype != "float32" else None,
    )


def _prepare(request: Request) -> Prepared:
    from transformers import AutoConfig
    from vllm.engine.arg_utils import EngineArgs

    model = request.model
    args = {"model": model, "trust_remote_code": request.trust_remote_code, **engine_options.parse(request.extra)}
    if os.environ.get("VLM_TP_HARNESS_CPU"):
        args.setdefault("dtype", "float32")  # most CPUs are slow in half precision
    config = runners.engine_config(args).model_config
    is_pooling = runners.is_pooling(config)
    if is_pooling and request.max_tokens:
        raise ValueError("--max-tokens does not apply: vLLM runs it as a pooling model, which generates no tokens")
    prompts = user_prompts.build(config, request.text, request.images, request.videos)
    several = {kind: len(items) for prompt in prompts for kind, items in prompt.media().items() if len(items) > 1}
    if several and "limit_mm_per_prompt" in {field.name for field in dataclasses.fields(EngineArgs)}:
        args.setdefault("limit_mm_per_prompt", several)
    _check_size(args, request.tp)
    # Pooling and the choice of a video's frames are vLLM's own, so transformers can't say what they should give.
    has_hf = not (is_pooling or request.videos or config.quantization)
    has_hf = has_hf and type(config.hf_config).__module__.startswith("transformers.")
    has_hf = has_hf and runners.hf_class(AutoConfig.from_pretrained(model, trust_remote_code=False)) is not None
    return Prepared(args, prompts, str(config.dtype).removeprefix("torch."), config.max_model_len, is_pooling, has_hf)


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
