"""Greedy answers from Hugging Face and from vLLM, in the same format, and the outputs of vLLM's pooling models."""

from __future__ import annotations

import inspect
import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from . import environment, images, process, video_files
from .answers import TOP, Answer, Pooled, Prompt

POOLING_TASKS = ("embed", "classify", "score", "token_embed", "token_classify", "encode")  # the first that a model has


class EngineStarted(NamedTuple):
    """The record that separates an engine's start-up calls from those for the prompts."""


class HfRunner:
    """Runs a model with transformers, in this process.

    `postprocess_inputs` gets the processor's output and returns what the model is to be called with.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        dtype: str = "float32",
        *,
        postprocess_inputs: Callable[[Any], Any] | None = None,
        trust_remote_code: bool = False,
        processor_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        import torch
        import transformers

        name, trust = os.fspath(model), {"trust_remote_code": trust_remote_code}
        config = transformers.AutoConfig.from_pretrained(name, **trust)
        model_class = hf_class(config)
        if model_class is None:
            raise ValueError(f"transformers has no implementation of {name}")
        key = "dtype" if environment.release("transformers") >= (4, 56) else "torch_dtype"
        self.model = model_class.from_pretrained(name, **{key: getattr(torch, dtype)}, **trust)
        self.model.to("cuda" if torch.cuda.is_available() else "cpu", getattr(torch, dtype)).eval()
        self.processor = transformers.AutoProcessor.from_pretrained(name, **trust)
        self.postprocess_inputs, self.processor_kwargs = postprocess_inputs, dict(processor_kwargs or {})

    def generate(self, prompts: Sequence[Prompt], max_tokens: int = 8) -> list[Answer]:
        return [self._answer(prompt, max_tokens) for prompt in prompts]

    def _answer(self, prompt: Prompt, max_tokens: int, max_model_len: int | None = None) -> Answer:
        if prompt.media().keys() - {"image"}:
            raise ValueError("HfRunner takes no videos or audios")
        pictures = {"images": [images.load(i) for i in prompt.images], **self.processor_kwargs} if prompt.images else {}
        # Like vLLM, give plain text to the tokenizer: Chameleon's processor would add a token to it.
        prepare = self.processor if pictures else getattr(self.processor, "tokenizer", self.processor)
        inputs = prepare(text=prompt.text, return_tensors="pt", **pictures).to(self.model.device)
        if self.postprocess_inputs:
            inputs = self.postprocess_inputs(inputs)
        if not hasattr(self.model.config, "vision_config"):
            inputs.pop("token_type_ids", None)
        length = inputs["input_ids"].shape[1]
        if max_model_len and length + max_tokens > max_model_len:  # vLLM would stop early, and so seem wrong
            raise ValueError(f"{length} prompt tokens and {max_tokens} new ones exceed max_model_len, {max_model_len}")
        greedy = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "max_new_tokens": max_tokens}
        output = self.model.generate(**inputs, **greedy, output_logits=True, return_dict_in_generate=True)
        ids = output.sequences[0, length:].tolist()
        tops = [step[0].float().log_softmax(-1).topk(TOP) for step in output.logits]
        logprobs = [dict(zip(top.indices.tolist(), top.values.tolist())) for top in tops]
        return Answer(ids, self.processor.decode(ids, skip_special_tokens=True), logprobs)


def hf_class(config: Any) -> Any:
    import transformers

    remote = [
        n for n in ("AutoModelForImageTextToText", "AutoModelForCausalLM") if n in getattr(config, "auto_map", ())
    ]
    names = [*(config.architectures or ()), *remote]
    return next((getattr(transformers, name) for name in names if hasattr(transformers, name)), None)


class VllmRunner:
    """Runs a model with vLLM's `LLM`, in processes of its own: on GPUs if there are `tp`, else on the CPU stand-in.

    Each `generate` starts an engine and ends it. A crash or a hang raises RunFailed.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        tp: int = 1,
        *,
        patched: bool = True,
        timeout: float = 900,
        env: Mapping[str, str] | None = None,
        **engine_args: Any,
    ) -> None:
        self.engine_args = {"model": os.fspath(model), "tensor_parallel_size": tp, **engine_args}
        self.env = {**(env or {}), **({} if patched else {"VLM_TP_PATCH": "0"})}
        self.on_gpu = environment.gpu_count() >= tp * engine_args.get("pipeline_parallel_size", 1)
        self.timeout, self.log = timeout, ""

    def generate(self, prompts: Sequence[Prompt], max_tokens: int = 8) -> list[Answer]:
        job = generate, self.engine_args, list(prompts), max_tokens
        finished = process.call(*job, env=self.env, timeout=self.timeout, on_gpu=self.on_gpu)
        self.log = finished.log
        return list(finished.value)


def engine_defaults() -> dict[str, Any]:
    """Return the engine arguments that the CPU stand-in needs; none on a GPU."""
    if not os.environ.get("VLM_TP_HARNESS_CPU"):
        return {}
    import dataclasses

    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor import models

    if hasattr(getattr(models, "registry", None), "_run_in_subprocess"):
        models.registry._run_in_subprocess = lambda inspect: inspect()  # it guards CUDA, and costs a second import
    defaults: dict[str, Any] = {"enforce_eager": True, "swap_space": 0}
    if environment.release() >= (0, 35):
        defaults["kernel_config"] = {"enable_jit_warmup": False}
    known = {field.name for field in dataclasses.fields(EngineArgs)}
    return {name: value for name, value in defaults.items() if name in known}


def engine_config(engine_args: Mapping[str, Any], as_server: bool = False) -> Any:
    """`as_server` gives it the batch sizes that `vllm serve` has by default."""
    from vllm.engine.arg_utils import EngineArgs
    from vllm.usage.usage_lib import UsageContext

    context = [UsageContext.OPENAI_API_SERVER] if as_server else []
    return EngineArgs(**{**engine_defaults(), **engine_args}).create_engine_config(*context)


def start_engine(engine_args: Mapping[str, Any]) -> Any:
    from vllm import LLM

    return LLM(**{**engine_defaults(), **engine_args})


def is_pooling(model_config: Any) -> bool:
    """Return whether vLLM runs the model for embeddings, classes or scores, and not to generate."""
    return getattr(model_config, "runner_type", "") == "pooling" or getattr(model_config, "embedding_mode", False)


def _request(llm: Any, prompt: Prompt) -> dict[str, Any]:
    """Return `prompt` as vLLM's `LLM` takes it, with its files decoded."""
    data = {modality: list(items) for modality, items in prompt.media().items()}
    if pictures := [images.load(image) for image in prompt.images]:
        data["image"] = pictures if len(pictures) > 1 else pictures[0]
    for video in data.pop("video", ()):
        is_file = isinstance(video, (str, os.PathLike))
        decoded = video_files.load(video, llm.llm_engine.model_config).data if is_file else {"video": [video]}
        for modality, items in decoded.items():
            data.setdefault(modality, []).extend(items)
    return {"prompt": prompt.text, **({"multi_modal_data": data} if data else {})}


def ask(llm: Any, prompts: Sequence[Prompt], max_tokens: int = 8) -> list[Answer]:
    from vllm import SamplingParams

    requests = [_request(llm, prompt) for prompt in prompts]
    sampling = SamplingParams(temperature=0, max_tokens=max_tokens, logprobs=TOP)
    outputs = [request.outputs[0] for request in llm.generate(requests, sampling, use_tqdm=False)]
    return [
        Answer(list(out.token_ids), out.text, [{t: p.logprob for t, p in step.items()} for step in out.logprobs or ()])
        for out in outputs
    ]


def _start_and_record(engine_args: Mapping[str, Any]) -> Any:
    llm = start_engine(engine_args)
    with open(os.environ.get(environment.RECORDS) or os.devnull, "ab") as records:
        pickle.dump(EngineStarted(), records)
    return llm


def generate(engine_args: Mapping[str, Any], prompts: Sequence[Prompt], max_tokens: int = 8) -> list[Answer]:
    return ask(_start_and_record(engine_args), prompts, max_tokens)


def pool(engine_args: Mapping[str, Any], prompts: Sequence[Prompt]) -> list[Pooled]:
    """Start an engine, and return a pooling model's output for each prompt, in the task that the engine serves."""
    import torch

    llm = _start_and_record(engine_args)
    options = {}
    if "pooling_task" in inspect.signature(llm.encode).parameters:
        offered = [task for task in POOLING_TASKS if task in getattr(llm, "supported_tasks", POOLING_TASKS)]
        task = options["pooling_task"] = getattr(llm, "pooling_task", None) or offered[0]
    else:
        task = getattr(llm.llm_engine.model_config, "task", "embed")
    outputs = [each.outputs for each in llm.encode([_request(llm, p) for p in prompts], use_tqdm=False, **options)]
    tensors = [torch.as_tensor(out.data if hasattr(out, "data") else out.embedding) for out in outputs]
    return [Pooled(task, str(tensor.dtype).removeprefix("torch."), tensor.cpu().double().numpy()) for tensor in tensors]


def generate_with_hf(
    model: str,
    options: Mapping[str, Any],
    prompts: Sequence[Prompt],
    max_tokens: int = 8,
    max_model_len: int | None = None,
) -> list[Answer]:
    def cast_pixels(inputs: Any) -> Any:
        return {name: x.to(runner.model.dtype) if name == "pixel_values" else x for name, x in inputs.items()}

    runner = HfRunner(model, postprocess_inputs=cast_pixels, **options)
    return [runner._answer(prompt, max_tokens, max_model_len) for prompt in prompts]
