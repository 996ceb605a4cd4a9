"""Tiny AWQ, GPTQ and FP8 checkpoints, and those formats' arithmetic in plain torch."""

import json
import re
import sys

import torch
import torch.nn.functional as F
import transformers as hf
from safetensors.torch import load_file, save_file

from vlm_tp_patch.harness import Prompt
from vlm_tp_patch.harness.cases import CASES
from vlm_tp_patch.harness.checkpoints import transformers_models
from vlm_tp_patch.harness.checkpoints.common import TEXT, roughen, tokenizer
from vlm_tp_patch.harness.images import pattern

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
FORMATS = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"},
    "gptq": GPTQ,
    "gptq-act-order": {**GPTQ, "desc_act": True},
    "fp8-block": {**FP8, "weight_block_size": [128, 128]},
}
AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # in an int32, of eight outputs that follow each other
LARGEST_FP8 = 448
KERNEL_CHOICES = "choose_mp_linear_kernel", "init_fp8_linear_kernel", "Fp8LinearOp"


def _shifts(scheme):
    places = AWQ_PLACES if scheme["quant_method"] == "awq" else range(32 // scheme["bits"])
    return torch.tensor(places) * scheme["bits"]


def _pack(values, scheme):
    """Along the last axis."""
    shifts = _shifts(scheme)
    return (values.long().unflatten(-1, (-1, len(shifts))) << shifts).sum(-1).int()


def _unpack(packed, scheme):
    return (packed.long()[..., None] >> _shifts(scheme) & 2 ** scheme["bits"] - 1).flatten(-2)


def quantize(weight, scheme):
    """A layer's tensors, by name. Scales differ much from group to group, so that a wrong one shows."""
    outputs, inputs = weight.shape
    if scheme["quant_method"] == "fp8":
        rows, columns = scheme.get("weight_block_size", weight.shape)
        blocks = weight.reshape(outputs // rows, rows, inputs // columns, columns)
        scales = blocks.abs().amax((1, 3), keepdim=True) / LARGEST_FP8
        scales *= 1 + 3 * torch.rand_like(scales)
        values = (blocks / scales).reshape(weight.shape).to(torch.float8_e4m3fn)
        if "weight_block_size" in scheme:
            return {"weight": values, "weight_scale_inv": scales[:, 0, :, 0]}
        return {"weight": values, "weight_scale": scales.reshape(())}
    middle, shape = 2 ** (scheme["bits"] - 1), (inputs // scheme["group_size"], outputs)
    order = torch.randperm(inputs, generator=torch.Generator().manual_seed(0))  # layers that are fused share theirs
    g_idx = (order if scheme.get("desc_act") else torch.arange(inputs)) // scheme["group_size"]
    scales = (weight.std() * (2 + 4 * torch.rand(shape)) / middle).half()
    is_awq = scheme["quant_method"] == "awq"
    zeros = middle + torch.randint(-2, 2, shape) * is_awq
    values = (weight.T / scales[g_idx] + zeros[g_idx]).round().clamp(0, 2 * middle - 1)
    if is_awq:
        return {"qweight": _pack(values, scheme), "qzeros": _pack(zeros, scheme), "scales": scales}
    qweight, qzeros = _pack(values.T, scheme).T, _pack(zeros - 1, scheme)
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales, "g_idx": g_idx.int()}


def dequantize(tensors, scheme):
    """As in the kernels, `g_idx` counts only with activation order."""
    if "weight_scale_inv" in tensors:
        blocks = torch.ones(scheme["weight_block_size"])
        return tensors["weight"].float() * torch.kron(tensors["weight_scale_inv"].contiguous(), blocks)
    if "qweight" not in tensors:
        return tensors["weight"].float() * tensors.get("weight_scale", 1)
    zeros = _unpack(tensors["qzeros"], scheme)
    if scheme["quant_method"] == "awq":
        values = _unpack(tensors["qweight"], scheme)
    else:
        values, zeros = _unpack(tensors["qweight"].T, scheme).T, zeros + 1
    g_idx = tensors["g_idx"].long() if scheme.get("desc_act") else torch.arange(len(values)) // scheme["group_size"]
    return ((values - zeros[g_idx]) * tensors["scales"].float()[g_idx]).T


def _quantize_files(folder, scheme, layers):
    """Those whose names match `layers`."""
    stored = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        layer, _, kind = name.rpartition(".")
        chosen = kind == "weight" and re.search(layers, layer)
        own = quantize(tensor, scheme) if chosen else {kind: tensor.half()}
        stored.update({f"{layer}.{kind}": value.contiguous() for kind, value in own.items()})
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "quantization_config": scheme}))


def save_decoder(folder, scheme, heads=2, kv_heads=2, width=384, head_dim=128, kind="Qwen2", layers="_proj$"):
    """The engine's arguments. By default the heads fit two ranks, and the MLP is three groups wide."""
    torch.manual_seed(0)
    counts = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "intermediate_size": width}
    config = getattr(hf, f"{kind}Config")(**{**TEXT, **counts, "hidden_size": head_dim * heads})
    roughen(hf.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    _quantize_files(folder, scheme, layers)
    return {"model": str(folder), "dtype": "float16", "max_model_len": 128, "max_num_seqs": 4}


def save_llava(folder, scheme=FP8, heads=3, head_dim=64):
    """The engine's arguments. The counts are the tower's, which some releases take to have the text's 64-wide heads."""
    torch.manual_seed(0)
    transformers_models.llava(folder, heads)
    config = hf.AutoConfig.from_pretrained(folder)
    config.vision_config.hidden_size, config.vision_config.intermediate_size = head_dim * heads, 256
    config.vision_feature_layer = [-2]  # a list gives the projector a contiguous input, which FP8 kernels need
    roughen(hf.LlavaForConditionalGeneration(config)).save_pretrained(folder)
    _quantize_files(folder, scheme, r"(_proj|fc\d|linear_\d)$")
    limits = {"max_model_len": 256, "max_num_seqs": 8, "limit_mm_per_prompt": {"image": 2}}
    return {"model": str(folder), "dtype": "float16", "model_impl": "transformers", **limits}


def prompts_for_llava():
    """A call is shared only if it is no larger than an earlier one."""
    prompts = CASES["llava-3-heads"].prompts()
    return [*prompts, Prompt(prompts[-1].text, [pattern(60, 45, seed) for seed in (5, 6)])]


def use_plain_kernels():
    """On a CPU, vLLM's quantized layers then multiply by their dequantized tensors. Those are made as ever."""
    from vllm.model_executor.layers.linear import LinearMethodBase
    from vllm.model_executor.layers.quantization import get_quantization_config

    def apply(method, layer, x, bias=None):
        tensors, config = {name: param.data for name, param in layer.named_parameters()}, method.quant_config
        scheme = {
            "quant_method": "gptq" if "GPTQ" in type(method).__name__ else "awq",
            "bits": 4,
            **{name: getattr(config, name, None) for name in ("group_size", "desc_act", "weight_block_size")},
        }
        if "weight_scale" in tensors:  # one for each of the layers that are fused in it
            widths = torch.tensor(layer.logical_widths)
            tensors["weight_scale"] = tensors["weight_scale"].repeat_interleave(widths)[:, None]
        return F.linear(x.float(), dequantize(tensors, scheme), None if bias is None else bias.float()).to(x.dtype)

    get_quantization_config("fp8")  # imports them all
    methods = LinearMethodBase.__subclasses__()
    for method in methods:
        methods += method.__subclasses__()
        if re.search("AWQ|GPTQ|^Fp8Linear", method.__name__):
            method.apply, method.process_weights_after_loading = apply, lambda *_: None
            home = vars(sys.modules[method.__module__])
            home.update({name: lambda *_, **__: _NoKernel for name in KERNEL_CHOICES if name in home})


class _NoKernel:
    def __init__(self, *_, **__):
        pass

    @staticmethod
    def input_quant_key():
        return None
