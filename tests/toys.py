"""Small models and inputs with known behaviour."""

import os
from pathlib import Path

import pytest
import timm
import torch
from torch import nn

import subreg_lib as sr

ROOT = Path(__file__).resolve().parents[1]
SMALL = {"img_size": 32, "patch_size": 8, "embed_dim": 24, "depth": 2, "num_classes": 5}
OPEN_GATE = {"min_confidence": 0.0, "threshold": 0.3, "max_area": 1.0}
FLOAT32 = {"precision": "float32"}

# Each is an architecture and its timm keywords.
VARIANTS = {
    "plain": ("vit_tiny_patch16_224", {}),
    "distilled": ("deit_tiny_distilled_patch16_224", {}),
    "registers": ("vit_tiny_patch16_224", {"reg_tokens": 4, "no_embed_class": True}),
    "average": ("vit_tiny_patch16_224", {"global_pool": "avg"}),
    "no class token": ("vit_tiny_patch16_224", {"global_pool": "avg", "class_token": False}),
    "clip": ("vit_base_patch16_clip_224", {}),
    "patch 14": ("vit_tiny_patch16_224", {"patch_size": 14, "img_size": 56}),
    "qk norm": ("vit_tiny_patch16_224", {"qk_norm": True}),
    "layer scale": ("vit_tiny_patch16_224", {"init_values": 0.5}),
    "dynamic size": ("vit_tiny_patch16_224", {"dynamic_img_size": True}),
}


def vit(variant="plain", seed=0, **options):
    """Weights far larger than timm's start, so that the output really depends on each region."""
    name, extra = VARIANTS[variant]
    torch.manual_seed(seed)
    model = sr.load_model(name, pretrained=False, device="cpu", **SMALL | extra | options)
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if parameter.ndim > 1:
                parameter.normal_(0, (2.5 if "head" in key else 1.0) / parameter[0].numel() ** 0.5)
    return model


def resnet(seed=0):
    torch.manual_seed(seed)
    return timm.create_model("test_resnet", num_classes=5).eval()


def pictures(count, size=(32, 32), seed=1, dtype=torch.float32):
    return torch.randn(count, 3, *size, generator=torch.Generator().manual_seed(seed)).to(dtype)


def grid(side, size=32):
    return torch.arange(side**2).view(side, side).repeat_interleave(size // side, 0).repeat_interleave(size // side, 1)


def predictions(model, images):
    with torch.no_grad():
        return model(images).argmax(1)


def gradient(loss, model):
    parameters = [p for p in model.parameters() if p.requires_grad]
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, parameters, materialize_grads=True)])


class Linear(nn.Module):
    """Two classes, with logit 0 equal to `bias` plus the weighted sum of the first channel."""

    def __init__(self, weight, bias=0.0):
        super().__init__()
        self.weight, self.bias = nn.Parameter(weight), bias

    def forward(self, x):
        logit = (x[:, 0] * self.weight).sum((1, 2)) + self.bias
        return torch.stack([logit, torch.zeros_like(logit)], 1)


def samples(name):
    """A folder of real photographs, which are not part of the repository; the test is skipped without it."""
    folder = Path(os.environ.get("SUBREG_SAMPLES", ROOT.parent / "shared" / "data")) / name
    if not folder.exists():
        pytest.skip(f"no {name} under $SUBREG_SAMPLES")
    return folder
