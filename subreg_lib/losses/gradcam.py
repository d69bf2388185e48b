"""The two Grad-CAM regularisers that both papers compare with."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from torchvision.transforms import RandomResizedCrop

from subreg_lib.attribution.cam import Reshape, activations, gradient_cam
from subreg_lib.checks import check_range
from subreg_lib.losses.base import Regulariser, Seeds, Terms, takes_batch
from subreg_lib.models.families import any_size
from subreg_lib.models.runtime import Classifier
from subreg_lib.models.taps import Layer
from subreg_lib.shapes import Images, Labels, Maps
from subreg_lib.transforms import warp

GC_CELLS = 196  # GC's weight of 25 was set for a mean over this many cells
EPSILON = 1e-8  # an all-zero map stays zero


@dataclass(eq=False, kw_only=True)
class _CAMLoss(Regulariser):
    pooled: bool = False  # average the gradient over positions, as Grad-CAM does and the losses' own code does not
    layer: Layer = None
    reshape: Reshape = None

    def __setattr__(self, name: str, value: Any) -> None:
        # The layer is the model's, and must not become a submodule of the loss.
        (object if name in ("layer", "reshape") else nn.Module).__setattr__(self, name, value)

    def _cam(
        self, model: nn.Module, images: Images, targets: Labels | None, labels: Labels
    ) -> tuple[Maps, Labels, Tensor]:
        """The maps, the predicted classes, and the labels' cross-entropy."""
        net = Classifier(model)
        found = activations(
            net, images, targets, False, self.layer, self.reshape, differentiable=torch.is_grad_enabled()
        )
        cross_entropy = F.cross_entropy(net.for_targets(found.logits, labels), labels)
        return gradient_cam(found, pooled=self.pooled), found.logits.argmax(1), cross_entropy


def _tile(tiles: Tensor) -> Tensor:
    return rearrange(tiles, "b (row column) ... h w -> b ... (row h) (column w)", row=2)


def composites(images: Images, labels: Labels) -> tuple[Images, Tensor]:
    """Each image in a random quadrant (one-hot, also returned), among three of the batch's other classes."""
    others = (labels[:, None] != labels).cpu()
    # Three different images where the batch has them, then repeats, and blank tiles if it has only one class.
    ranked = (torch.rand(others.shape) + others).argsort(1, descending=True)
    quadrant = F.one_hot(torch.randint(4, (len(images),)), 4).bool()
    slot = ((~quadrant).cumsum(1) - 1) % others.sum(1, keepdim=True).clamp(min=1)
    source = torch.where(quadrant, torch.arange(len(images))[:, None], ranked.gather(1, slot))
    shown = (quadrant | others.any(1, keepdim=True)).to(images.device)
    return _tile(images[source] * shown[..., None, None, None]), quadrant.to(images.device)


@dataclass(eq=False, kw_only=True)
class GradCAMConsistencyLoss(_CAMLoss):
    """GC (Pillai and Pirsiavash, 2021): in a 2x2 composite, the true class's map should be the single image's."""

    name = "gc"
    shrink: bool = False  # scale the composite down to the input size: four times fewer tokens

    @takes_batch
    def terms(self, model: nn.Module, images: Images, labels: Labels, seeds: Seeds = None) -> Terms:
        single, _, cross_entropy = self._cam(model, images, labels, labels)
        composite, quadrant = composites(images, labels)
        expected = _tile(single[:, None] * quadrant[..., None, None])
        if self.shrink:
            composite = F.avg_pool2d(composite, 2)
        try:
            with any_size(model):
                actual, _, _ = self._cam(model, composite, labels, labels)
        except (AssertionError, RuntimeError, ValueError) as error:
            error.add_note("GC shows the model images of twice the size. If it cannot take them, pass shrink=True.")
            raise
        actual = F.interpolate(actual[:, None], expected.shape[-2:], mode="bilinear")[:, 0]
        actual, expected = (F.normalize(maps.flatten(1), p=1, eps=EPSILON) for maps in (actual, expected))
        return {self.name: (actual - expected).abs().sum(1).mean() / GC_CELLS, "cross_entropy": cross_entropy}


def random_crops(images: Images, min_area: float) -> Tensor:
    """A random resized crop and flip for each image, as (batch, 2, 3) affine matrices, which fit any resolution."""
    height, width = images.shape[-2:]
    matrices = []
    for image in images:
        top, left, h, w = RandomResizedCrop.get_params(image, [min_area, 1.0], [3 / 4, 4 / 3])
        flip = -1 if torch.rand(()) < 0.5 else 1
        matrices.append(
            [[flip * w / width, 0, (2 * left + w) / width - 1], [0, h / height, (2 * top + h) / height - 1]]
        )
    return torch.tensor(matrices, dtype=torch.float64)


@dataclass(eq=False, kw_only=True)
class ContrastiveGradCAMLoss(_CAMLoss):
    """CGC (Pillai et al., 2022): a crop's map should be the crop of the map, and unlike the other images' maps."""

    name = "cgc"
    transforms = ("flip",)
    temperature: float = 0.5
    min_crop: float = 0.08

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("temperature", self.temperature, 1e-6)
        check_range("min_crop", self.min_crop, 0, 1)

    @takes_batch
    def terms(self, model: nn.Module, images: Images, labels: Labels, seeds: Seeds = None) -> Terms:
        crops = random_crops(images, self.min_crop)
        maps, predicted, cross_entropy = self._cam(model, images, None, labels)
        cropped_maps, _, crop_cross_entropy = self._cam(model, warp(images, crops), predicted, labels)
        q, k = (F.normalize(x.flatten(1), eps=EPSILON) for x in (cropped_maps, warp(maps[:, None], crops)))
        similarity = (q @ q.T).to(q.dtype).diagonal_scatter((q * k).sum(1))  # positives on the diagonal
        return {
            self.name: F.cross_entropy(similarity / self.temperature, torch.arange(len(q), device=q.device)),
            "cross_entropy": cross_entropy,
            "crop_cross_entropy": crop_cross_entropy,
        }
