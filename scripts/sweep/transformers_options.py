"""Options that the general rules of `shrink` don't reach or get wrong, by the name of the config class."""

from . import shrink

SMALL_EFFICIENTNET = {"width_coefficient": 0.25, "depth_coefficient": 1.0, "hidden_dim": 320}
SMALL_SAM_NECK = {"downsample_channels": [32, shrink.WIDTH], "mlp_ratio": 2.0}
SMALL_VQVAE = {"base_channels": 32, "channel_multiplier": [1, 1], "num_res_blocks": 1}
SMALL_DINOV2 = {
    "model_type": "dinov2",
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "patch_size": 4,
}
TINY_TIMM_VIT = {"architecture": "test_vit", "model_args": {"depth": 2, "img_size": 64}}
OWN_OPTIONS = {
    "AlignVisionConfig": SMALL_EFFICIENTNET,
    "Apertus1p5VisionTokenizerConfig": SMALL_VQVAE,
    "BitConfig": {"num_groups": 4, "hidden_sizes": [32, 32, 64, 64]},
    "ChameleonVQVAEConfig": SMALL_VQVAE,
    "CvtConfig": {"depth": [1, 2, 3], "embed_dim": [16, 32, 64]},
    "DeepseekOcr2SamVisionConfig": SMALL_SAM_NECK,
    "DeepseekOcr2VisionEncoderConfig": {"vocab_size": 8},
    "DonutSwinConfig": {"window_size": 2},
    "DepthProConfig": {
        **dict.fromkeys(["image_model_config", "patch_model_config", "fov_model_config"], SMALL_DINOV2),
        "patch_size": 16,
        "intermediate_hook_ids": [1, 0],
        "intermediate_feature_dims": [16, 16],
        "scaled_images_feature_dims": [16, 16, 16],
    },
    "Dots3NoteVisionConfig": {"pyramid_num_routed": [0, 4]},
    "EdgeTamVisionConfig": {
        "backbone_config": {
            "model_type": "timm_wrapper",
            "architecture": "test_resnet",
            "model_args": {"features_only": True, "out_indices": [1, 2, 3, 4]},
        },
        "backbone_channel_list": [96, 192, 48, 32],
    },
    "EfficientNetConfig": SMALL_EFFICIENTNET,
    "Emu3VQVAEConfig": {**SMALL_VQVAE, "latent_channels": 32, "attn_resolutions": [1]},
    "FlavaImageCodebookConfig": {"hidden_size": 16, "num_blocks_per_group": 1, "vocab_size": 64},
    "Florence2VisionConfig": {"num_groups": [4, 4, 4, 4], "window_size": 4},
    "HGNetV2Config": {
        "stem_channels": [3, 16, 16],
        "stage_in_channels": [16, 16, 32, 48],
        "stage_mid_channels": [16, 16, 16, 16],
        "stage_out_channels": [16, 32, 48, 64],
        "stage_numb_of_layers": [2, 2, 2, 2],
    },
    "Gemma4UnifiedVisionConfig": {"mm_embed_dim": shrink.WIDTH, "output_proj_dims": shrink.WIDTH},
    "Gemma4VisionConfig": {"pooling_kernel_size": 2, "position_embedding_size": 8},
    "InklingVisionConfig": {"patch_size": 8, "num_hidden_layers": 2},
    "JanusVQVAEConfig": {**SMALL_VQVAE, "channel_multiplier": [1] * 4, "num_patches": 8, "num_embeddings": 64},
    "Llama4VisionConfig": {"intermediate_size": 4 * shrink.WIDTH},
    "LwDetrViTConfig": {"num_windows": 4},
    "MobileNetV1Config": {"depth_multiplier": 0.25},
    "MobileNetV2Config": {"depth_multiplier": 0.25},
    "MobileViTV2Config": {"width_multiplier": 0.25},
    "Molmo2VisionConfig": {"num_position_embeddings": 16},
    "PPLCNetConfig": {"scale": 0.25},
    "PPLCNetV3Config": {"scale": 0.25, "conv_symmetric_num": 1},
    "PPLCNetV4Config": {
        "stem_channels": [3, 16, 16],
        "block_configs": [[[3, 16, 16, stride, stride == 1]] for stride in (1, 2, 2, 2)],
    },
    "Sam2HieraDetConfig": {
        "hidden_size": 16,
        "embed_dim_per_stage": [16, 32, 64, 128],
        "global_attention_blocks": [3],
        "window_size_per_stage": [8, 4, 2, 2],
    },
    "Sam2VisionConfig": {"backbone_channel_list": [128, 64, 32, 16]},
    "Swin2SRConfig": {"image_size": 8, "window_size": 4, "depths": [2], "num_heads": [4]},
    "SwinConfig": {"window_size": 2},
    "TextNetConfig": {"stem_out_channels": 16, "hidden_sizes": [16, 16, 32, 32, 64]},
    "TimmBackboneConfig": {"backbone": "test_resnet"},
    "TimmWrapperConfig": TINY_TIMM_VIT,
    "UnlimitedOcrSamVisionConfig": SMALL_SAM_NECK,
}
