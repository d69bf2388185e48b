"""The table of dense explainers, and their maps at the input's size."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from subreg_lib.attribution import attention, cam, relevance
from subreg_lib.models.runtime import Classifier, check_finite, placement
from subreg_lib.shapes import Images, Labels, Logits, Maps

# Your own explainer: (model, images, targets) -> maps of any size.
type MapFunction = Callable[[Any, Images, Labels], Any]


def uniform(net: Classifier, images: Images, targets: Labels | None) -> tuple[Maps, Logits]:
    """The same heat everywhere: what a box metric gives for nothing."""
    return torch.ones_like(images[:, 0]), net(images)


def center(net: Classifier, images: Images, targets: Labels | None) -> tuple[Maps, Logits]:
    """A Gaussian whose deviation is a quarter of the side: what the photographers' habits give."""
    y, x = ((2 * torch.arange(side) + 1 - side) / side for side in images.shape[-2:])
    return (-2 * (y[:, None] ** 2 + x**2)).exp().expand(len(images), -1, -1), net(images)


# Each explainer, and how its maps are brought to [0, 1]. The CAMs lose their minimum, as in pytorch-grad-cam.
EXPLAINERS: dict[str, tuple[Callable[..., tuple[Maps, Logits]], Callable[[Maps], Maps]]] = {
    "gradcam": (cam.gradcam, cam.min_max),
    "gradcam++": (cam.gradcam_plus_plus, cam.min_max),
    "scorecam": (cam.scorecam, cam.min_max),
    "rollout": (attention.rollout, cam.peak_to_one),
    "grad_eclip": (attention.grad_eclip, cam.peak_to_one),
    "attnlrp": (relevance.attnlrp, cam.peak_to_one),
    "uniform": (uniform, cam.peak_to_one),
    "center": (center, cam.peak_to_one),
}


def options_of(method: str) -> list[str]:
    """The keywords that this explainer takes. A CAM hands its own on to `activations`."""
    names = list(inspect.signature(EXPLAINERS[method][0]).parameters)[3:]
    return ["prompt_mean", "layer", "reshape"] if names == ["where"] else names


def _own(function: MapFunction) -> Callable[..., tuple[Maps, Logits]]:
    def explainer(net: Classifier, images: Images, targets: Labels | None) -> tuple[Maps, Logits]:
        targets = cam.or_predicted(targets, logits := net(images))
        # The user's code gets the user's model, at its own precision.
        with torch.enable_grad(), torch.autocast(net.device.type, enabled=False):
            maps = function(net.original, images.to(*placement(net.original), copy=True), targets)
        maps = torch.as_tensor(maps).detach()
        if maps.ndim != 3 or len(maps) != len(images) or not maps.isfinite().all():
            raise ValueError(f"Your explainer must return finite ({len(images)}, height, width) maps: {maps.shape}.")
        return maps.clamp(min=0), logits

    return explainer


def dense_maps(
    net: Classifier, images: Images, targets: Labels | None, method: str | MapFunction, **options: Any
) -> tuple[Maps, Logits]:
    """Float32 maps in [0, 1] at the images' size, for the targets or the predicted classes, and the logits."""
    explainer, scale = (_own(method), cam.peak_to_one) if callable(method) else EXPLAINERS[method]
    size = net.chunk(images)
    parts = [
        explainer(
            net, images[start : start + size], None if targets is None else targets[start : start + size], **options
        )
        for start in range(0, len(images), size)
    ]
    maps, logits = (torch.cat(column).to(net.device) for column in zip(*parts, strict=True))
    check_finite(logits)
    check_finite(maps)
    return scale(F.interpolate(maps[:, None].float(), images.shape[-2:], mode="bilinear")[:, 0]), logits


def correlations(a: Maps, b: Maps) -> Tensor:
    """Pearson's r between each map of `a` and each of `b`, all in [0, 1]; NaN where one is flat, rounding aside."""

    def standardised(maps: Maps) -> Tensor:
        flat = maps.flatten(1).double()
        return F.normalize(flat - flat.mean(1, keepdim=True)).where(flat.std(1, keepdim=True) > 1e-6, torch.nan)

    return standardised(a) @ standardised(b).T
