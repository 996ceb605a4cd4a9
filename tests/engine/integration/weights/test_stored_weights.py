"""Weights that vLLM saves, caches, sends or replaces are right, or refused with the cause and the way out.

Starting ranks costs more than any check, so one pair of ranks runs all the trials and the tests read the outcomes.
"""

import contextlib
import gc
import json
import os
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from support import call, engine_args

import vlm_tp_patch
from vlm_tp_patch.encoder.tower import tower_of
from vlm_tp_patch.harness import model_level
from vlm_tp_patch.harness.ranks import on_ranks
from vlm_tp_patch.harness.runners import engine_config

TIMM = "deepseek-vl2"
# For the Transformers backend. None has an integer buffer, which tensorizer would load as floats, on stock too.
BACKEND, FUSED_QKV, THREE_HEADS = "fused-swiglu", "fused-qkv", "three-heads"
RIGHT = "right"


class Subject:
    """One checkpoint on this rank. A side is "stock", or the mode that the shim is in."""

    def __init__(self, args, folder, hugging_face=None):
        self.args, self.folder = args, folder
        self.pixels = torch.randn(3, 3, 56, 56, generator=torch.Generator().manual_seed(0))
        self.reference = self.features(hugging_face or self.load("stock"))
        folder.mkdir(exist_ok=True)

    @contextlib.contextmanager
    def side(self, side, **changes):
        from vllm import distributed
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.layers.rotary_embedding import _ROPE_DICT

        _ROPE_DICT.clear()  # or each model would share a layer with those before it
        os.environ["VLM_TP_PATCH_MODE"] = "auto" if side == "stock" else side
        vlm_tp_patch.uninstall() if side == "stock" else vlm_tp_patch.install()
        self.config = engine_config({**self.args, **changes})
        with set_current_vllm_config(self.config):
            if not distributed.model_parallel_is_initialized():
                distributed.init_distributed_environment(2, dist.get_rank(), local_rank=dist.get_rank(), backend="gloo")
                distributed.ensure_model_parallel_initialized(2, 1)
            yield self.config

    def load(self, side, **changes):
        from vllm.model_executor.model_loader import get_model

        with self.side(side, **changes) as config:
            return get_model(vllm_config=config)

    def features(self, model):
        for layer in model.modules():
            if hasattr(layer, "quant_method"):  # vLLM's CPU platform sets this after an ordinary load only
                _keep_weight(layer)
        if hasattr(model, "vision"):
            return model.vision.forward_features(self.pixels)
        return torch.cat(list(model.model.get_image_features(self.pixels).pooler_output))

    def judge(self, model):
        """Whether its features are right, and how it is laid out."""
        error = float((self.features(model) - self.reference).norm() / self.reference.norm())
        return RIGHT if error <= 1e-5 else f"wrong by {error:.1e}", _layout(model)

    def checkpoint(self):
        return load_file(Path(self.args["model"]) / "model.safetensors")


def _layout(model):
    return next((tower.plan.mode for tower in map(tower_of, model.modules()) if tower), "stock")


def _keep_weight(layer, *_, **__):
    layer.cpu_linear = torch.nn.functional.linear


def _behave_as_on_a_gpu():
    """On a CPU vLLM packs a linear layer's weight and drops the original, so there would be nothing to save."""
    from vllm.model_executor.layers import utils

    packing = utils.dispatch_cpu_unquantized_gemm
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get("dispatch_cpu_unquantized_gemm") is packing:
            module.dispatch_cpu_unquantized_gemm = _keep_weight
    torch.accelerator.current_device_index = lambda: 0


def _outcome(trial, *args, **kwargs):
    try:
        return trial(*args, **kwargs)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def _tensorizer(subject, writer, reader, **changes):
    """The files are written as vLLM writes them, but past the refusal, as the shim once let them be."""
    from tensorizer import TensorSerializer

    uri = str(subject.folder / f"{writer}-%03d.tensors")
    if not os.path.exists(uri % dist.get_rank()):
        model = subject.load(writer)
        for name in [name for name, _ in model.named_children() if "vlm_tp_patch" in name]:
            delattr(model, name)
        model.vllm_tensorized_marker = torch.nn.Parameter(torch.ones(1, device="meta"), requires_grad=False)
        serializer = TensorSerializer(uri % dist.get_rank())
        serializer.write_module(model)
        serializer.close()
    extra = {"tensorizer_uri": uri}
    return subject.judge(subject.load(reader, load_format="tensorizer", model_loader_extra_config=extra, **changes))


def _save(subject, side, how):
    from vllm.model_executor import model_loader as loaders
    from vllm.model_executor.model_loader import tensorizer

    model, folder = subject.load(side), subject.folder / f"saved-{side}-{how}-{dist.get_rank()}"
    folder.mkdir()
    files = tensorizer.TensorizerConfig(tensorizer_uri=str(folder / "%03d.tensors"))

    class Plugin(loaders.DefaultModelLoader):
        def save_model(self, *, where, model):
            torch.save(model.state_dict(), where / "state.pt")

    savers = {
        "sharded_state": lambda: loaders.ShardedStateLoader.save_model(model, str(folder)),
        "tensorizer": lambda: loaders.TensorizerLoader.save_model(model, files, subject.config.model_config),
        "serialize": lambda: tensorizer.serialize_vllm_model(model, files, subject.config.model_config),
        "plugin": lambda: Plugin(subject.config.load_config).save_model(where=folder, model=model),
    }
    return _outcome(savers[how]), len(list(folder.iterdir()))


def _shards(subject):
    from vllm.config import LoadConfig
    from vllm.model_executor.model_loader import ShardedStateLoader

    folder = subject.folder / "shards"
    if not folder.exists() or not list(folder.glob(f"*rank-{dist.get_rank()}-*")):
        folder.mkdir(exist_ok=True)
        ShardedStateLoader.save_model(subject.load("stock"), str(folder))
    return str(folder), LoadConfig(load_format="sharded_state")


def _shards_by_another_loader(subject):
    """As a draft model is loaded: the engine's own format is an ordinary one."""
    from vllm.model_executor.model_loader import get_model

    folder, load_config = _shards(subject)
    with subject.side("weights") as config:
        config.model_config.model_weights = folder
        return subject.judge(get_model(vllm_config=config, load_config=load_config))


def _shards_into_a_live_model(subject):
    from vllm.model_executor.model_loader import get_model_loader

    folder, load_config = _shards(subject)
    model = subject.load("data")
    subject.config.model_config.model_weights = folder
    return _outcome(get_model_loader(load_config).load_weights, model, subject.config.model_config), subject.judge(
        model
    )


def _daemons_model(subject):
    from vllm.preload.daemon import WeightCacheDaemon

    with subject.side("weights") as config:
        return WeightCacheDaemon(config, dist.get_rank(), dist.get_rank(), "unused").get_model()


def _cache(subject, writer, reader):
    """All that `--load-format ipc_cache` does but for the socket and CUDA's handles."""
    from vllm.model_executor.model_loader.utils import build_model_from_processed_weights
    from vllm.preload.utils import collect_tensors

    tensors, kinds, aliases = collect_tensors(_daemons_model(subject) if writer == "daemon" else subject.load(writer))
    manifest = {"tensors": {name: {"is_param": kind == "param"} for name, kind in kinds.items()}}
    with subject.side(reader, load_format="ipc_cache") as config:
        parts = config, config.model_config, "", tensors, manifest, aliases, {}, config.load_config
        return subject.judge(build_model_from_processed_weights(*parts))


def _forget(model):
    for param in model.parameters():
        param.fill_(0.01)


def _reload(subject, model, weights, is_checkpoint_format):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.reload.inplace import reload_weights

    with set_current_vllm_config(subject.config):
        reload_weights(subject.config, model, weights, None, is_checkpoint_format)


def _reload_tensors(subject, writer, reader, container=list):
    tensors = [(name, param.clone()) for name, param in subject.load(writer).named_parameters()]
    model = subject.load(reader)
    if writer == reader:
        _forget(model)
    return _outcome(_reload, subject, model, container(tensors), False), subject.judge(model)


def _reload_checkpoint(subject, side, reload_mode="auto"):
    os.environ["VLLM_RELOAD_MODE"] = reload_mode
    try:
        model = subject.load(side)
        _forget(model)
        _reload(subject, model, None, True)
        return subject.judge(model)
    finally:
        del os.environ["VLLM_RELOAD_MODE"]


def _planned_update(subject):
    """What the nccl, sparse_disk and sharded_rdt transfers do with what they receive."""
    from vllm.distributed.weight_transfer.base import ParamMeta
    from vllm.model_executor.model_loader import reload

    os.environ["VLLM_RELOAD_MODE"] = "direct"
    try:
        model, weights = subject.load("weights"), subject.checkpoint()
        _forget(model)
        reload.start_reload(model)
        plan = reload.plan_loads(model, [ParamMeta(name, x.dtype, tuple(x.shape)) for name, x in weights.items()])
        reload.load_planned(model, plan, list(weights.items()))
        reload.finish_reload(model, subject.config.model_config, torch.device("cpu"))
        return subject.judge(model)
    finally:
        del os.environ["VLLM_RELOAD_MODE"]


def _sparse_update(subject):
    """What the sparse_nccl transfer does: here it repairs every other element, and then the rest."""
    from vllm.model_executor.model_loader import checkpoint_weight_patch as sparse

    model, patches = subject.load("weights"), []
    _forget(model.vision)
    for start in (0, 1):
        for name, x in subject.checkpoint().items():
            if name.startswith("vision."):
                where = torch.arange(start, x.numel(), 2)
                fields = {"shape": tuple(x.shape), "dtype": x.dtype, "values": x.flatten()[where], "indices": where}
                patches.append(sparse.CheckpointWeightPatch(name=name, **fields))
    sparse.load_checkpoint_weight_patches(model, patches)
    return subject.judge(model)


def _transfer(subject, side, backend):
    return _layout(subject.load(side, weight_transfer_config={"backend": backend}))


def _elastic(subject):
    from vllm.model_executor.model_loader import get_model

    with subject.side("data") as config:
        config.parallel_config.enable_elastic_ep = True  # vLLM accepts the option only for GPUs
        return _layout(get_model(vllm_config=config))


def _model_share(subject):
    from vllm.config.model_share import ModelShareConfig
    from vllm.model_executor.model_loader import get_model

    with subject.side("data") as config:
        config.model_share_config = ModelShareConfig()  # an engine that loads a checkpoint, and offers it to others
        return _layout(get_model(vllm_config=config))


def _record_slices(subject, side):
    """The dry run in which 0.35's sharded RDT learns what each rank needs."""
    from vllm.distributed.weight_transfer.sharded_rdt_fake import BakeSink, FakeRDTTensor

    model, sink = subject.load(side), BakeSink()
    weights = {name: x for name, x in subject.checkpoint().items() if name.startswith("vision.")}
    model.load_weights((n, FakeRDTTensor(n, x.shape, x.dtype, x.device, sink=sink)) for n, x in weights.items())
    return sink.copied_names == weights.keys()


def _quantized(subject, stored_quantized):
    """A config that names every linear layer of the tower, whether or not its MLPs are stored quantized."""
    from vllm.model_executor.model_loader import get_model_loader

    folder = shutil.copytree(subject.args["model"], subject.folder / f"fp8-{stored_quantized}-{dist.get_rank()}")
    weights = subject.checkpoint()
    mlps = [name for name in weights if name.startswith("vision.") and ".mlp.fc" in name and name.endswith("weight")]
    for name in mlps if stored_quantized else ():
        scale = weights[f"{name}_scale"] = weights[name].abs().amax(1, keepdim=True) / 448
        weights[name] = (weights[name] / scale).to(torch.float8_e4m3fn)
    save_file(weights, folder / "model.safetensors")
    scheme = {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True, "dynamic": False}
    inputs = {**scheme, "strategy": "token", "dynamic": True}
    groups = {"all": {"targets": ["Linear"], "weights": scheme, "input_activations": inputs}}
    method = {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups}
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {**method, "ignore": ["re:.*language.*", "re:.*lm_head"]}
    (folder / "config.json").write_text(json.dumps(config))

    def loaded(side):  # and not repacked, which needs a GPU
        with subject.side(side, model=str(folder), dtype="bfloat16") as config:
            loader = get_model_loader(config.load_config)
            model = loader.create_model(config, config.model_config)
            loader.load_weights(model, config.model_config)
            return model

    model = loaded("data")
    if not stored_quantized:
        return _layout(model)
    ours, stock = model.vision.state_dict(), loaded("stock").vision.state_dict()
    return _layout(model), ours.keys() == stock.keys() and all(ours[n].float().equal(stock[n].float()) for n in ours)


def _fused_checkpoint(folder, name):
    """Hugging Face stores these towers' q, k and v, or their SwiGLU's two inputs, as one matrix and one bias."""
    import transformers as hf

    from vlm_tp_patch.harness.checkpoints.common import IMAGE_TOKEN_ID, TEXT, roughen, tokenizer
    from vlm_tp_patch.harness.checkpoints.transformers_models import SQUARE, VISION, _save

    torch.manual_seed(0)
    if name == FUSED_QKV:
        vision = hf.QianfanOCRVisionConfig(**{**VISION, "image_size": (56, 56), "patch_size": (14, 14)})
        text = hf.Qwen3Config(**TEXT, head_dim=64)
        config = hf.QianfanOCRConfig(vision_config=vision, text_config=text, image_token_id=IMAGE_TOKEN_ID)
        tokens = {"context_image_token": "<ctx>", "start_image_token": "<img>", "end_image_token": "</img>"}
        processor = hf.QianfanOCRProcessor(
            image_processor=hf.GotOcr2ImageProcessor(size=SQUARE),
            tokenizer=tokenizer(list(tokens.values()), **tokens),
            image_placeholder_token="<ctx>",
        )
        model = hf.QianfanOCRForConditionalGeneration(config)
    else:
        heads = {"num_attention_heads": 3 if name == THREE_HEADS else 4}
        vision = hf.Dinov2Config(hidden_size=48, num_hidden_layers=2, image_size=56, use_swiglu_ffn=True, **heads)
        config = hf.LlavaConfig(vision_config=vision, text_config=hf.LlamaConfig(**TEXT), image_token_id=IMAGE_TOKEN_ID)
        processor = hf.LlavaProcessor(hf.CLIPImageProcessor(crop_size=SQUARE), tokenizer(), patch_size=14)
        model = hf.LlavaForConditionalGeneration(config)
    _save(folder / name, roughen(model), processor)
    return model.eval()


TENSORIZED = [("stock", "weights"), ("data", "weights"), ("weights", "data")]
SAVERS = ["sharded_state", "tensorizer", "serialize", "plugin"]


def _trials(args, folder, hugging_face):
    _behave_as_on_a_gpu()
    torch.set_grad_enabled(False)
    subjects = {name: Subject(args[name], folder / f"{name}-files", hugging_face.get(name)) for name in args}
    timm, backend = subjects[TIMM], subjects[BACKEND]
    trials = {}
    for case, subject in ((TIMM, timm), (BACKEND, backend)):
        trials |= {("tensorizer", case, *sides): partial(_tensorizer, subject, *sides) for sides in TENSORIZED}
        trials["save", case, "sharded_state"] = partial(_save, subject, "data", "sharded_state")
        for sides in (("daemon", "stock"), ("daemon", "auto"), ("data", "stock"), ("data", "auto")):
            trials[("cache", case, *sides)] = partial(_cache, subject, *sides)
        trials["reload stock's", case] = partial(_reload_tensors, subject, "stock", "data")
    trials |= {("save", TIMM, how): partial(_save, timm, "data", how) for how in SAVERS}
    trials |= {
        ("reload checkpoint", m): partial(_reload_checkpoint, timm, "weights", m) for m in ("layerwise", "direct")
    }
    for sides in (("auto", "sharded_rdt"), ("weights", "sharded_rdt"), ("weights", "nccl"), ("data", "new")):
        trials[("transfer", *sides)] = partial(_transfer, timm, *sides)
    graphs = {"compilation_config": {"cudagraph_mm_encoder": True}}
    trials |= {
        "tensorizer with an obstacle": partial(_tensorizer, timm, "data", "data", **graphs),
        "tensorizer without stock": partial(_tensorizer, subjects[THREE_HEADS], "weights", "auto"),
        "another loader": partial(_shards_by_another_loader, timm),
        "live model": partial(_shards_into_a_live_model, timm),
        "reload a stream": partial(_reload_tensors, timm, "stock", "weights", iter),
        "reload its own": partial(_reload_tensors, timm, "weights", "weights"),
        "planned": partial(_planned_update, timm),
        "sparse": partial(_sparse_update, timm),
        "elastic": partial(_elastic, timm),
        "model share": partial(_model_share, timm),
        ("slices", "data"): partial(_record_slices, timm, "data"),
        ("slices", "weights"): partial(_record_slices, timm, "weights"),
        ("quantized", True): partial(_quantized, timm, True),
        ("quantized", False): partial(_quantized, timm, False),
    }
    for name in (BACKEND, FUSED_QKV):
        trials["fused", name, "data"] = lambda subject=subjects[name]: subject.judge(subject.load("data"))
        trials["fused", name, "weights"] = partial(_reload_checkpoint, subjects[name], "weights", "layerwise")
    return {name: _outcome(trial) for name, trial in trials.items()}


def _on_two_ranks(timm_args, folder):
    hugging_face = {name: _fused_checkpoint(folder, name) for name in (BACKEND, FUSED_QKV, THREE_HEADS)}
    args = {name: {**timm_args, "model": str(folder / name), "model_impl": "transformers"} for name in hugging_face}
    args[TIMM] = timm_args
    for case in (TIMM, BACKEND):
        engine_config(args[case])  # imports the model once, and not in each rank
    gc.freeze()  # vLLM collects garbage twice for each load
    return on_ranks(2, _trials, args, folder, hugging_face)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    first, second = call(TIMM, _on_two_ranks, engine_args(TIMM), tmp_path_factory.mktemp("weights"), timeout=400).value
    assert first == second
    return first


def refused(outcome, *words):
    return all(word in outcome for word in ("vlm_tp_patch", "VLM_TP_PATCH", *words))


@pytest.mark.parametrize("case", [TIMM, BACKEND])
@pytest.mark.parametrize("writer, reader", TENSORIZED)
def test_tensorizer_files_load_in_the_layout_that_they_have(outcomes, case, writer, reader):
    assert outcomes["tensorizer", case, writer, reader] == (RIGHT, writer)


def test_tensorizer_files_of_a_tower_that_stock_cannot_build(outcomes):
    assert outcomes["tensorizer without stock"] == (RIGHT, "weights")


def test_tensorizer_files_that_fit_no_layout_are_refused(outcomes):
    assert refused(outcomes["tensorizer with an obstacle"], "LayoutError", "mlp.fc1.weight has shape")


@pytest.mark.parametrize("case, how", [(BACKEND, "sharded_state"), *((TIMM, how) for how in SAVERS)])
def test_a_split_tower_is_not_saved_rank_by_rank(outcomes, case, how):
    error, files = outcomes["save", case, how]
    assert refused(error, "Save it with VLM_TP_PATCH=0") and files == 0


def test_a_loader_with_a_format_of_its_own_gets_stocks_layout(outcomes):
    assert outcomes["another loader"] == (RIGHT, "stock")


def test_stocks_shards_are_not_loaded_into_a_live_split_tower(outcomes):
    error, afterwards = outcomes["live model"]
    assert refused(error, "load format sharded_state") and afterwards == (RIGHT, "data")


@pytest.mark.parametrize("case", [TIMM, BACKEND])
@pytest.mark.parametrize("reader", ["stock", "auto"])
def test_any_engine_can_use_the_cache_of_a_daemon_with_the_shim(outcomes, case, reader):
    assert outcomes["cache", case, "daemon", reader] == (RIGHT, "stock")


@pytest.mark.parametrize("case", [TIMM, BACKEND])
def test_tensors_copied_from_a_split_tower_are_refused_even_by_stock(outcomes, case):
    assert refused(outcomes["cache", case, "data", "auto"], "another layout")
    error = outcomes["cache", case, "data", "stock"]
    assert "has no matching module" in error and (case == BACKEND or refused(error))


@pytest.mark.parametrize("case", [TIMM, BACKEND])
def test_a_reload_of_stocks_shards_is_refused_before_it_writes(outcomes, case):
    error, afterwards = outcomes["reload stock's", case]
    assert refused(error, "is_checkpoint_format=True", "No weight has changed") and afterwards == (RIGHT, "data")


def test_a_stream_of_stocks_shards_is_refused(outcomes):
    assert refused(outcomes["reload a stream"][0], "reload all of them")


def test_a_split_tower_reloads_its_own_tensors(outcomes):
    assert outcomes["reload its own"] == (None, (RIGHT, "weights"))


@pytest.mark.parametrize(
    "update", [("reload checkpoint", "layerwise"), ("reload checkpoint", "direct"), "planned", "sparse"], ids=str
)
def test_updates_with_whole_tensors_reach_the_shards(outcomes, update):
    assert outcomes[update] == (RIGHT, "weights")


@pytest.mark.parametrize(
    "mode, backend, layout",
    [
        ("weights", "nccl", "weights"),
        ("auto", "sharded_rdt", "data"),
        ("weights", "sharded_rdt", "stock"),
        ("data", "new", "stock"),
    ],
)
def test_a_weight_transfer_gets_a_layout_that_it_can_fill(outcomes, mode, backend, layout):
    assert outcomes["transfer", mode, backend] == layout


@pytest.mark.parametrize("feature", ["elastic", "model share"])
def test_engines_that_copy_each_others_tensors_get_stocks_layout(outcomes, feature):
    assert outcomes[feature] == "stock"


@pytest.mark.vllm("0.35")
def test_slices_can_be_recorded_in_data_mode_only(outcomes):
    assert outcomes["slices", "data"] is True
    assert refused(outcomes["slices", "weights"], "VLM_TP_PATCH_MODE=data")


def test_a_timm_tower_stays_stocks_only_if_its_mlps_are_stored_quantized(outcomes):
    assert outcomes["quantized", True] == ("stock", True)
    assert outcomes["quantized", False] == "data"


@pytest.mark.parametrize("name", [BACKEND, FUSED_QKV])
@pytest.mark.parametrize("mode", ["data", "weights"])
def test_a_checkpoint_with_a_fused_bias(outcomes, name, mode):
    assert outcomes["fused", name, mode] == (RIGHT, mode)


def _save_minicpm(args, folder):
    from vllm.model_executor import model_loader

    loaders = sys.modules.get(f"{model_loader.__name__}.loader", model_loader)
    with model_level.loaded(args) as model:
        return _outcome(loaders.ShardedStateLoader.save_model, model, str(folder))


def _save_minicpm_in_each_mode(args, folder):
    engine_config(args)
    outcomes = {}
    for mode in ("weights", "data"):
        os.environ["VLM_TP_PATCH_MODE"] = mode
        vlm_tp_patch.install()
        outcomes[mode] = on_ranks(2, _save_minicpm, args, folder)[0], len(list(folder.iterdir()))
    return outcomes


@pytest.mark.vllm("0.5.4", "0.9.2")
def test_a_tower_that_stock_keeps_whole_can_be_saved_in_data_mode(tmp_path):
    outcomes = call("minicpm-v", _save_minicpm_in_each_mode, engine_args("minicpm-v"), tmp_path).value
    assert refused(outcomes["weights"][0]) and outcomes["weights"][1] == 0
    assert outcomes["data"] == (None, 2)
