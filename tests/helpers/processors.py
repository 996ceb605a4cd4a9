"""vLLM's multimodal processors with the image settings of real checkpoints, without an engine or weights."""

import json
import pickle
from pathlib import Path

from support import smolvlm

from vlm_tp_patch.harness import environment, runners

GRIDS = [[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]]
QWEN = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
QWEN.update(vision_start="<|vision_start|>", vision_end="<|vision_end|>")


def square(side):
    return {"height": side, "width": side}


def _vision(kind, side, patch=14, **more):
    return kind(hidden_size=64, num_hidden_layers=2, num_attention_heads=4, image_size=side, patch_size=patch, **more)


def _qwen(hf, words, text, config, processor, video, patch):
    ids = {f"{name}_token_id": 4 + number for number, name in enumerate(QWEN)}
    sizes = {"size": {"shortest_edge": 56 * 56, "longest_edge": 16384 * 4 * patch**2}, "patch_size": patch}
    sizes.update(min_pixels=56 * 56, max_pixels=sizes["size"]["longest_edge"])
    tokens = words(list(QWEN.values()), **{f"{name}_token": token for name, token in QWEN.items()})
    return config(**ids), processor(hf.Qwen2VLImageProcessor(**sizes), tokens, video(**sizes))


def qwen2_5_vl(hf, words, text):
    return _qwen(hf, words, text, hf.Qwen2_5_VLConfig, hf.Qwen2_5_VLProcessor, hf.Qwen2VLVideoProcessor, 14)


def qwen3_vl(hf, words, text):
    return _qwen(hf, words, text, hf.Qwen3VLConfig, hf.Qwen3VLProcessor, hf.Qwen3VLVideoProcessor, 16)


def gemma3(hf, words, text):
    tokens = {"boi_token": "<image>", "image_token": "<soft>", "eoi_token": "</image>"}
    ids = {"boi_token_index": 4, "image_token_index": 5, "eoi_token_index": 6}
    config = hf.Gemma3Config(vision_config=_vision(hf.SiglipVisionConfig, 896), **ids)
    pixels = hf.Gemma3ImageProcessor(size=square(896), do_convert_rgb=True)
    return config, hf.Gemma3Processor(pixels, words([*tokens.values(), "\n", "\n\n", "\n\n\n", "\n\n\n\n"], **tokens))


def llava(hf, words, text):
    config = hf.LlavaConfig(vision_config=_vision(hf.CLIPVisionConfig, 336), text_config=text, image_token_index=4)
    pixels = hf.CLIPImageProcessor(size={"shortest_edge": 336}, crop_size=square(336))
    return config, hf.LlavaProcessor(pixels, words(), patch_size=14, vision_feature_select_strategy="default")


def llava_next(hf, words, text):
    config = hf.LlavaNextConfig(
        vision_config=_vision(hf.CLIPVisionConfig, 336),
        text_config=text,
        image_token_index=4,
        image_grid_pinpoints=GRIDS,
    )
    pixels = hf.LlavaNextImageProcessor(size={"shortest_edge": 336}, crop_size=square(336), image_grid_pinpoints=GRIDS)
    return config, hf.LlavaNextProcessor(pixels, words(), patch_size=14, vision_feature_select_strategy="default")


def llava_onevision(hf, words, text):
    grids = [[384 * a, 384 * b] for a in range(1, 4) for b in range(1, 4)]
    tokens = {"image_token_index": 4, "video_token_index": 5, "image_grid_pinpoints": grids}
    config = hf.LlavaOnevisionConfig(vision_config=_vision(hf.SiglipVisionConfig, 384), text_config=text, **tokens)
    return config, hf.LlavaOnevisionProcessor(
        image_processor=hf.LlavaOnevisionImageProcessor(size=square(384), image_grid_pinpoints=grids),
        video_processor=hf.LlavaOnevisionVideoProcessor(size=square(384)),
        tokenizer=words(["<image>", "<video>"]),
        num_image_tokens=729,
        vision_feature_select_strategy="full",
    )


def pixtral(hf, words, text):
    config = hf.LlavaConfig(
        vision_config=_vision(hf.PixtralVisionConfig, 1024, 16), text_config=text, image_token_index=4
    )
    tokens = words(["<image>", "[IMG_BREAK]", "[IMG_END]"])
    return config, hf.PixtralProcessor(hf.PixtralImageProcessor(), tokens, patch_size=16, image_token="<image>")


def internvl(hf, words, text):
    tokens = {"context_image_token": "<image>", "start_image_token": "<img>", "end_image_token": "</img>"}
    tokens["video_token"] = "<video>"
    config = hf.InternVLConfig(text_config=text, image_token_id=4)
    return config, hf.InternVLProcessor(
        image_processor=hf.GotOcr2ImageProcessor(size=square(448), crop_to_patches=True),
        video_processor=hf.InternVLVideoProcessor(size=square(448)),
        tokenizer=words(list(tokens.values()), **tokens),
    )


def blip2(hf, words, text):
    config = hf.Blip2Config(image_token_index=4)
    return config, hf.Blip2Processor(hf.BlipImageProcessor(size=square(224)), words(), num_query_tokens=32)


def _deepseek_vl2(folder):
    from vlm_tp_patch.harness.checkpoints.timm_models import deepseek_vl2

    deepseek_vl2(folder)
    for name in ("config.json", "processor_config.json"):
        config = json.loads((folder / name).read_text())
        config["candidate_resolutions"] = [[384 * a, 384 * b] for a in range(1, 10) for b in range(1, 9 // a + 1)]
        (folder / name).write_text(json.dumps(config))


def _nemotron_vl(folder):
    """vLLM's processor for it resizes inside torch.compile."""
    import transformers as hf

    from vlm_tp_patch.harness.checkpoints.common import tokenizer

    class RemoteConfig(hf.PreTrainedConfig):
        model_type = "NemotronH_Nano_VL_V2"

        def __init__(self, **options):
            super().__init__(**options)
            self.text_config, self.vision_config = hf.NemotronHConfig(), hf.PreTrainedConfig(args={})

    hf.AutoConfig.register(RemoteConfig.model_type, RemoteConfig, exist_ok=True)
    tokenizer(["<image>", "<video>", "<img>", "</img>"]).save_pretrained(folder)
    config = {"architectures": [RemoteConfig.model_type], "model_type": RemoteConfig.model_type}
    config.update(force_image_size=256, patch_size=16, downsample_ratio=0.5, use_thumbnail=True)
    (folder / "config.json").write_text(json.dumps({**config, "norm_mean": [0.4] * 3, "norm_std": [0.3] * 3}))


ARCHITECTURES = {
    qwen2_5_vl: "Qwen2_5_VL",
    qwen3_vl: "Qwen3VL",
    gemma3: "Gemma3",
    llava: "Llava",
    llava_next: "LlavaNext",
    llava_onevision: "LlavaOnevision",
    pixtral: "Llava",
    internvl: "InternVL",
    blip2: "Blip2",
}
# These have no processor class in Transformers, or need more than its defaults. The architecture sweep builds them.
FROM_THE_SWEEP = {
    "internvl_chat": "InternVLChatModel",
    "mistral3": "Mistral3ForConditionalGeneration",
    "glm4v": "Glm4vForConditionalGeneration",
    "deepseek_ocr": "DeepseekOCRForCausalLM",
    "paddleocr_vl": "PaddleOCRVLForConditionalGeneration",
    "dots_ocr": "DotsOCRForCausalLM",
}
ENV = {"VLM_TP_HARNESS_TINY": '{"depth": 1, "embed_dim": 48, "num_heads": 3}', "TORCHDYNAMO_DISABLE": "0"}


def _from_the_sweep(architecture, folder):
    from architectures import checkpoint
    from architectures.recipes import recipe_of
    from vllm.model_executor.models import ModelRegistry

    folder.mkdir(exist_ok=True)
    recipe = recipe_of(architecture)
    if "force_image_size" in recipe.config:  # the sweep shrinks the tiles
        tower = {**recipe.config["vision_config"], "image_size": 448}
        recipe = recipe._replace(config={**recipe.config, "force_image_size": 448, "vision_config": tower})
    checkpoint.write(architecture, recipe, ModelRegistry.models[architecture].load_model_cls(), folder)
    return str(folder)


def _save(family):
    import transformers as hf

    from vlm_tp_patch.harness.checkpoints import common

    if family == "smolvlm":
        return smolvlm()
    folder = Path(environment.scratch(), f"processor-{family}")
    if family in FROM_THE_SWEEP:
        return _from_the_sweep(FROM_THE_SWEEP[family], folder)
    if family == "nemotron_vl":  # every process has to register its config
        _nemotron_vl(folder)
    elif not folder.exists():
        folder.mkdir()
        if family == "deepseek_vl2":
            _deepseek_vl2(folder)
        else:
            config, processor = globals()[family](hf, common.tokenizer, hf.LlamaConfig(**common.TEXT))
            config.architectures = [ARCHITECTURES[globals()[family]] + "ForConditionalGeneration"]
            config.save_pretrained(folder)
            processor.save_pretrained(folder)
    return str(folder)


class Processor:
    """Call it with images, or with `video=[frames]`, for all that vLLM would send to its engine. It has no cache."""

    def __init__(self, family, dtype="bfloat16", **engine_args):
        from vllm.engine.arg_utils import EngineArgs
        from vllm.multimodal import MULTIMODAL_REGISTRY

        runners.engine_defaults()
        self.family, self.is_old = family, environment.release() < (0, 10)
        self.config = EngineArgs(model=_save(family), dtype=dtype, **engine_args).create_model_config()
        self.vllms = MULTIMODAL_REGISTRY.create_processor(self.config, **{"disable_cache": True} if self.is_old else {})

    def __call__(self, *images, video=None, **options):
        if video is not None:  # without a prompt, since some need tokens that these tokenizers lack
            from vlm_tp_patch.integration.frontend.recording_check import items_of

            return {"mm_kwargs": items_of(self.vllms, "video", video)}
        data = {"image": list(images)}
        text = self.vllms.dummy_inputs.get_dummy_text({kind: len(items) for kind, items in data.items()})
        tokens = self.vllms.info.get_tokenizer().encode(text + "What is this?")
        if self.is_old:
            return self.vllms.apply(tokens, data, options, return_mm_hashes=True)
        return self.vllms(tokens, self.vllms.info.parse_mm_data(data), hf_processor_mm_kwargs=options)

    def start_recording(self, room=1 << 30, device="cpu"):
        """As a front end does whose worker has `room` bytes on `device`."""
        import torch
        import vllm.v1.engine.core_client
        import vllm.v1.worker.gpu.model_runner  # noqa: F401

        from vlm_tp_patch.integration.frontend.recording import start_recording
        from vlm_tp_patch.integration.worker import pixel_replay
        from vlm_tp_patch.patching.registry import registry

        pixel_replay.rooms[torch.device(device)] = room
        self.recorder = start_recording(self.vllms, room, "", registry._attempts["gpu-preprocessing-client"].edits)
        return self.recorder

    def recorded(self, *images, **options):
        from vlm_tp_patch.context import scoped
        from vlm_tp_patch.integration.frontend.recorder import active

        with scoped(active, self.recorder):
            return self(*images, **options)


def in_the_worker(result, device="cpu"):
    """Return what the encoder gets for a processor's `result`, by way of the engine, and the bytes that were sent."""
    from vllm.multimodal.inputs import MultiModalKwargsItem
    from vllm.multimodal.utils import group_and_batch_mm_items
    from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

    from vlm_tp_patch.integration.worker.pixel_transport import trust

    trust(encoder := MsgpackEncoder(), decoder := MsgpackDecoder(MultiModalKwargsItem))
    messages = [encoder.encode(item) for items in result["mm_kwargs"].values() for item in items]
    items = [pickle.loads(pickle.dumps(decoder.decode(message))) for message in messages]
    batches = list(group_and_batch_mm_items(items, device=device, pin_memory=device != "cpu"))
    return {**result, "mm_kwargs": batches}, sum(memoryview(frame).nbytes for message in messages for frame in message)
