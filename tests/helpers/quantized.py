"""Tiny AWQ, GPTQ, FP8 and compressed-tensors checkpoints, and those formats' arithmetic in plain torch."""

import json
import re
import shutil
import sys
from importlib import import_module

import torch
import torch.nn.functional as F
import transformers as hf
from safetensors.torch import load_file, save_file

from vlm_tp_patch.harness import Prompt, environment
from vlm_tp_patch.harness.cases import CASES
from vlm_tp_patch.harness.checkpoints import transformers_models
from vlm_tp_patch.harness.checkpoints.common import TEXT, roughen, tokenizer
from vlm_tp_patch.harness.images import pattern


def _compressed(layout, weights, inputs=None):
    """A compressed-tensors config. `inputs` is how activations are quantized, dynamically and to the weights' type."""
    weights = {"num_bits": 8, "type": "int", "symmetric": True, "dynamic": False, **weights}
    inputs = inputs and {"num_bits": 8, "type": weights["type"], "symmetric": True, "dynamic": True, **inputs}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs, "output_activations": None}
    config = {"quant_method": "compressed-tensors", "format": f"{layout}-quantized", "kv_cache_scheme": None}
    return {**config, "quantization_status": "compressed", "config_groups": {"group_0": group}}


BY_GROUP = {"strategy": "group", "group_size": 128}
BY_CHANNEL, BY_TOKEN = {"strategy": "channel"}, {"strategy": "token"}
BY_BLOCK = {"strategy": "block", "block_structure": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
FORMATS = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"},
    "gptq": GPTQ,
    "gptq-act-order": {**GPTQ, "desc_act": True},
    "fp8-block": {**FP8, "weight_block_size": [128, 128]},
    "ct-w4a16": _compressed("pack", {"num_bits": 4, **BY_GROUP}),
    "ct-w4a16-asym": _compressed("pack", {"num_bits": 4, "symmetric": False, **BY_GROUP}),
    "ct-w8a16-channel": _compressed("pack", BY_CHANNEL),
    "ct-w8a8": _compressed("int", BY_CHANNEL, BY_TOKEN),
    "ct-fp8-channel": _compressed("float", {"type": "float", **BY_CHANNEL}, BY_TOKEN),
    "ct-fp8-block": _compressed("float", {"type": "float", **BY_BLOCK}, BY_GROUP),
}
LANGUAGE_LAYERS = r"^(?!.*(visual|vision)).*(_proj|in_proj_qkv|in_proj_z)$"
AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # in an int32, of eight outputs that follow each other
LARGEST_FP8 = 448
KERNEL_CHOICES = "choose_mp_linear_kernel", "init_fp8_linear_kernel", "Fp8LinearOp"
COMPRESSED_EXPERTS = "vllm.model_executor.layers.quantization.compressed_tensors" + ".compressed_tensors_moe" * 2


def _flat(scheme):
    """Give a compressed-tensors config the keys that the other formats have."""
    if "config_groups" not in scheme:
        return scheme
    weights = scheme["config_groups"]["group_0"]["weights"]
    return {**scheme, **weights, "bits": weights["num_bits"], "weight_block_size": weights.get("block_structure")}


def _shifts(scheme, word=32):
    places = AWQ_PLACES if scheme["quant_method"] == "awq" else range(word // scheme["bits"])
    return torch.tensor(places) * scheme["bits"]


def _pack(values, scheme):
    """Along the last axis."""
    shifts = _shifts(scheme)
    return (values.long().unflatten(-1, (-1, len(shifts))) << shifts).sum(-1).int()


def _unpack(packed, scheme):
    return (packed.long()[..., None] >> _shifts(scheme, 8 * packed.element_size()) & 2 ** scheme["bits"] - 1).flatten(
        -2
    )


def _spread(scales, shape, block=None):
    """Give each weight its scale. Without a `block`, the scales divide `shape` evenly."""
    scales = torch.atleast_2d(scales.float())
    rows, columns = block or (shape[0] // scales.shape[0], shape[1] // scales.shape[1])
    return scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: shape[0], : shape[1]]


def _quantize_compressed(weight, scheme, dtype):
    rows, columns = scheme["weight_block_size"] or (1, scheme.get("group_size") or weight.shape[1])
    peaks = F.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0]
    middle, is_float = 2 ** (scheme["bits"] - 1), scheme["type"] == "float"
    scales = (peaks * (1.05 + torch.rand_like(peaks)) / (LARGEST_FP8 if is_float else middle)).to(dtype)
    values = weight / _spread(scales, weight.shape, (rows, columns))
    if is_float:
        return {"weight": values.clamp(-LARGEST_FP8, LARGEST_FP8).to(torch.float8_e4m3fn), "weight_scale": scales}
    if scheme["format"] == "int-quantized":
        return {"weight": values.round().clamp(-middle, middle - 1).to(torch.int8), "weight_scale": scales}
    zeros = middle + torch.randint(-2, 2, scales.shape) * (not scheme["symmetric"])
    values = (values + _spread(zeros, weight.shape)).round().clamp(0, 2 * middle - 1)
    stored = {
        "weight_packed": _pack(values, scheme),
        "weight_scale": scales,
        "weight_shape": torch.tensor(weight.shape),
    }
    return stored if scheme["symmetric"] else {**stored, "weight_zero_point": _pack(zeros.T, scheme).T}


def quantize(weight, scheme, dtype=torch.float16):
    """A layer's tensors, by name. Scales differ much from group to group, so that a wrong one shows."""
    if scheme["quant_method"] == "compressed-tensors":
        return _quantize_compressed(weight, _flat(scheme), dtype)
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
    scales = (weight.std() * (2 + 4 * torch.rand(shape)) / middle).to(dtype)
    is_awq = scheme["quant_method"] == "awq"
    zeros = middle + torch.randint(-2, 2, shape) * is_awq
    values = (weight.T / scales[g_idx] + zeros[g_idx]).round().clamp(0, 2 * middle - 1)
    if is_awq:
        return {"qweight": _pack(values, scheme), "qzeros": _pack(zeros, scheme), "scales": scales}
    qweight, qzeros = _pack(values.T, scheme).T, _pack(zeros - 1, scheme)
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales, "g_idx": g_idx.int()}


def dequantize(tensors, scheme):
    """As in the kernels, `g_idx` counts only with activation order."""
    scheme = _flat(scheme)
    if "weight_packed" in tensors:
        values, zeros = _unpack(tensors["weight_packed"], scheme), 2 ** (scheme["bits"] - 1)
        if "weight_zero_point" in tensors:
            zeros = _spread(_unpack(tensors["weight_zero_point"].T, scheme).T, values.shape)
        return (values - zeros) * _spread(tensors["weight_scale"], values.shape)
    if "qweight" not in tensors:
        weight, scales = tensors["weight"].float(), tensors.get("weight_scale_inv", tensors.get("weight_scale"))
        return weight if scales is None else weight * _spread(scales, weight.shape, scheme.get("weight_block_size"))
    zeros = _unpack(tensors["qzeros"], scheme)
    if scheme["quant_method"] == "awq":
        values = _unpack(tensors["qweight"], scheme)
    else:
        values, zeros = _unpack(tensors["qweight"].T, scheme).T, zeros + 1
    g_idx = tensors["g_idx"].long() if scheme.get("desc_act") else torch.arange(len(values)) // scheme["group_size"]
    return ((values - zeros[g_idx]) * tensors["scales"].float()[g_idx]).T


def _by_expert(weights):
    """Split Qwen3-VL-MoE's fused experts, [experts, in, out], into a layer for each projection of each expert."""
    for name, tensor in weights.items():
        experts, _, fused = name.rpartition(".")
        if not experts.endswith(".experts"):
            yield name, tensor
            continue
        parts = fused.removesuffix("_proj").split("_")
        for number, matrix in enumerate(tensor):
            for part, own in zip(parts, matrix.T.chunk(len(parts))):
                yield f"{experts}.{number}.{part}_proj.weight", own


def _rewrite(folder, tensors, dtype, quantization):
    save_file(
        {name: x.clone().contiguous() for name, x in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    config = json.loads((folder / "config.json").read_text())
    for part in (config, config.get("text_config", {}), config.get("vision_config", {})):
        part.update({key: dtype for key in ("dtype", "torch_dtype") if key in part})
    config.pop("quantization_config", None)
    config.update({"quantization_config": quantization} if quantization else {})
    (folder / "config.json").write_text(json.dumps(config))


def quantize_files(folder, scheme, layers=LANGUAGE_LAYERS, dtype="float16"):
    """Quantize, in place, a saved checkpoint's layers whose names match `layers`, and store the rest in `dtype`.

    The config lists the linear layers that are left, unless `scheme` has a list of its own.
    """
    stored, left, floats = {}, [], getattr(torch, dtype)
    for name, tensor in _by_expert(load_file(folder / "model.safetensors")):
        layer, _, kind = name.rpartition(".")
        chosen = kind == "weight" and re.search(layers, layer)
        own = quantize(tensor, scheme, floats) if chosen else {kind: tensor.to(floats)}
        stored.update({f"{layer}.{kind}": value for kind, value in own.items()})
        left += [layer] * (not chosen and tensor.dim() in (2, 3) and "embed" not in layer)
    key = "ignore" if "config_groups" in scheme else "modules_to_not_convert"
    _rewrite(folder, stored, dtype, {key: left, **scheme})


def dequantize_files(folder, target):
    """Copy a checkpoint of `quantize_files` to `target`, with float32 weights that equal the quantized ones."""
    scheme, layers, stored = json.loads((folder / "config.json").read_text())["quantization_config"], {}, {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        layer, _, kind = name.rpartition(".")
        layers.setdefault(layer, {})[kind] = tensor
    for layer, own in layers.items():
        if any("scale" in kind for kind in own):
            own = {"weight": dequantize(own, scheme), **({"bias": own["bias"]} if "bias" in own else {})}
        stored.update({f"{layer}.{kind}": tensor.float() for kind, tensor in own.items()})
    _rewrite(shutil.copytree(folder, target), stored, "float32", None)


def save_decoder(folder, scheme, heads=2, kv_heads=2, width=384, head_dim=128, kind="Qwen2", layers="_proj$"):
    """The engine's arguments. By default the heads fit two ranks, and the MLP is three groups wide."""
    torch.manual_seed(0)
    counts = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "intermediate_size": width}
    config = getattr(hf, f"{kind}Config")(**{**TEXT, **counts, "hidden_size": head_dim * heads})
    roughen(hf.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    quantize_files(folder, scheme, layers)
    return {"model": str(folder), "dtype": "float16", "max_model_len": 128, "max_num_seqs": 4}


def save_llava(folder, scheme=FP8, heads=3, head_dim=64):
    """The engine's arguments. The counts are the tower's, which some releases take to have the text's 64-wide heads."""
    torch.manual_seed(0)
    transformers_models.llava(folder, heads)
    config = hf.AutoConfig.from_pretrained(folder)
    config.vision_config.hidden_size, config.vision_config.intermediate_size = head_dim * heads, 256
    config.vision_feature_layer = [-2]  # a list gives the projector a contiguous input, which FP8 kernels need
    roughen(hf.LlavaForConditionalGeneration(config)).save_pretrained(folder)
    quantize_files(folder, scheme, r"(_proj|fc\d|linear_\d)$")
    limits = {"max_model_len": 256, "max_num_seqs": 8, "limit_mm_per_prompt": {"image": 2}}
    return {"model": str(folder), "dtype": "float16", "model_impl": "transformers", **limits}


def prompts_for_llava():
    """A call is shared only if it is no larger than an earlier one."""
    prompts = CASES["llava-3-heads"].prompts()
    return [*prompts, Prompt(prompts[-1].text, [pattern(60, 45, seed) for seed in (5, 6)])]


def _scheme_of(method, layer):
    """What `dequantize` needs to know of a layer that vLLM has built."""
    name, config = type(method).__name__, getattr(method, "quant_config", None)
    bits = getattr(config, "weight_bits", None) or getattr(method, "num_bits", None)
    if hasattr(layer, "scheme"):
        bits = 32 // getattr(layer.scheme, "pack_factor", 4)
    return {
        "quant_method": "awq" if "AWQ" in name else "gptq",
        "bits": bits,
        "weight_block_size": getattr(method, "moe_block_shape", None) or getattr(layer, "weight_block_size", None),
        **{key: getattr(config, key) for key in ("group_size", "desc_act") if hasattr(config, key)},
    }


def _linear(method, layer, x, bias=None):
    tensors = {name: param.data for name, param in layer.named_parameters()}
    if "weight_scale" in tensors and tensors["weight_scale"].dim() == 1:  # one for each of the layers fused in it
        tensors["weight_scale"] = tensors["weight_scale"].repeat_interleave(torch.tensor(layer.logical_widths))[:, None]
    weight = dequantize(tensors, _scheme_of(method, layer))
    return F.linear(x.float(), weight, None if bias is None else bias.float()).to(x.dtype)


def _expert_weights(method, layer, prefix):
    """Yield each local expert's dequantized matrix. `prefix` is "w13_" or "w2_"."""
    params = {name[len(prefix) :]: x.data for name, x in layer.named_parameters() if name.startswith(prefix) and len(x)}
    if type(method).__name__ == "MoeWNA16Method":  # its loader repacks AWQ and GPTQ as compressed-tensors, in bytes
        names = {"qweight": "weight_packed", "scales": "weight_scale", "qzeros": "weight_zero_point"}
        params = {names[name]: x for name, x in params.items()}
    for own in zip(*params.values()):
        tensors = dict(zip(params, own))
        if "weight_scale" in tensors and tensors["weight_scale"].dim() == 1:  # the gate's and the up projection's
            tensors["weight_scale"] = tensors["weight_scale"][:, None]
        yield dequantize(tensors, _scheme_of(method, layer))


def _experts(method, layer, x, topk_weights, topk_ids, **_):
    from cpu_standin.experts import run_experts

    weights = (_expert_weights(method, layer, prefix) for prefix in ("w13_", "w2_"))
    return run_experts(x, *weights, topk_weights, topk_ids, layer.activation.value, layer.expert_map)


def _subclasses(base, names):
    found = base.__subclasses__()
    for kind in found:
        found += kind.__subclasses__()
    return [kind for kind in found if re.search(names, kind.__name__)]


def use_plain_kernels():
    """On a CPU, vLLM's quantized layers then multiply by their dequantized tensors. Those are made as ever.

    Activations are not quantized. Experts need vLLM 0.35.
    """
    from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
    from vllm.model_executor.layers.linear import LinearMethodBase
    from vllm.model_executor.layers.quantization import get_quantization_config
    from vllm.model_executor.layers.quantization.compressed_tensors.schemes import CompressedTensorsScheme

    get_quantization_config("fp8")  # imports them all
    linear = _subclasses(LinearMethodBase, "AWQ|GPTQ|^Fp8Linear|^CompressedTensorsLinearMethod")
    for method in linear:
        method.apply, method.process_weights_after_loading = _linear, lambda *_: None
    for kind in (*linear, *_subclasses(CompressedTensorsScheme, "")):
        home = vars(sys.modules[kind.__module__])
        home.update({name: lambda *_, **__: _NoKernel for name in KERNEL_CHOICES if name in home})
    if environment.release() >= (0, 35):
        for name in ("wna16", "w8a8_fp8", "w8a8_int8"):  # vLLM imports these only as it builds a layer
            import_module(f"{COMPRESSED_EXPERTS}_{name}")
        for method in _subclasses(FusedMoEMethodBase, "AWQ|GPTQ|^Fp8MoE|WNA16|^CompressedTensorsW8A8"):
            method.apply = _experts
            method.process_weights_after_loading = method.get_fused_moe_quant_config = lambda *_: None


class _NoKernel:
    def __init__(self, *_, **__):
        pass

    @staticmethod
    def input_quant_key():
        return None
