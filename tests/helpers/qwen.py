"""The harness's tiny Qwen-VLs, with the same weights in each run."""

import torch

from vlm_tp_patch.harness.cases import QWEN_IMAGE
from vlm_tp_patch.harness.checkpoints import own_models

PLACEHOLDER = QWEN_IMAGE


def save_qwen2_5_vl(folder):
    torch.manual_seed(0)
    own_models.qwen2_5_vl(folder)


def save_qwen3_vl(folder, heads=2):
    torch.manual_seed(0)
    own_models.qwen3_vl(folder, heads)
