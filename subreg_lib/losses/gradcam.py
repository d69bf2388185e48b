"""The two Grad-CAM regularisers that both papers compare with."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from torchvision.transforms import RandomResizedCrop

from subreg_lib.attribution.cam import Activations, activations, gradient_cam
from subreg_lib.checks import check_range
from subreg_lib.losses.base import Regulariser, Seeds
from subreg_lib.models import vit
from subreg_lib.models.runtime import Classifier
from subreg_lib.shapes import Images, Labels, Maps

GC_CELLS = 196  # GC's weight of 25 was set for a mean over this many cells
EPSILON = 1e-8  # an all-zero map stays zero


def _training_cam(model: nn.Module, images: Images, targets: Labels | None, pooled: bool) -> tuple[Maps, Activations]:
    found = activations(Classifier(model), images, targets, differentiable=torch.is_grad_enabled())
    return gradient_cam(found, pooled=pooled), found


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
class GradCAMConsistencyLoss(Regulariser):
    """GC (Pillai and Pirsiavash, 2021): in a 2x2 composite, the true class's map should be the single image's."""

    name = "gc"
    shrink: bool = False  # scale the composite down to the input size: four times fewer tokens
    pooled: bool = False  # average the gradient over positions, as Grad-CAM does and GC's own code does not

    def terms(self, model: nn.Module, images: Images, labels: Labels, seeds: Seeds = None) -> dict[str, Tensor]:
        single, found = _training_cam(model, images, labels, self.pooled)
        composite, quadrant = composites(images, labels)
        expected = _tile(single[:, None] * quadrant[..., None, None])
        if self.shrink:
            composite = F.avg_pool2d(composite, 2)
        with vit.any_size(Classifier(model).model):
            actual, _ = _training_cam(model, composite, labels, self.pooled)
        actual = F.interpolate(actual[:, None], expected.shape[-2:], mode="bilinear")[:, 0]
        actual, expected = (F.normalize(maps.flatten(1), p=1, eps=EPSILON) for maps in (actual, expected))
        return {
            self.name: (actual - expected).abs().sum(1).mean() / GC_CELLS,
            "cross_entropy": F.cross_entropy(found.logits, labels),
        }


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


def warp(x: Tensor, matrices: Tensor) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):  # bfloat16 coordinates would be off by a pixel
        grid = F.affine_grid(matrices.to(x), list(x.shape), align_corners=False)
        return F.grid_sample(x, grid, padding_mode="border", align_corners=False)


@dataclass(eq=False, kw_only=True)
class ContrastiveGradCAMLoss(Regulariser):
    """CGC (Pillai et al., 2022): a crop's map should be the crop of the map, and unlike the other images' maps."""

    name = "cgc"
    temperature: float = 0.5
    min_crop: float = 0.08
    pooled: bool = False  # as in GradCAMConsistencyLoss

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("temperature", self.temperature, 1e-6)
        check_range("min_crop", self.min_crop, 0, 1)

    def terms(self, model: nn.Module, images: Images, labels: Labels, seeds: Seeds = None) -> dict[str, Tensor]:
        crops = random_crops(images, self.min_crop)
        maps, found = _training_cam(model, images, None, self.pooled)
        cropped_maps, cropped = _training_cam(model, warp(images, crops), found.logits.argmax(1), self.pooled)
        q, k = (F.normalize(x.flatten(1), eps=EPSILON) for x in (cropped_maps, warp(maps[:, None], crops)))
        similarity = (q @ q.T).to(q.dtype).diagonal_scatter((q * k).sum(1))  # positives on the diagonal
        return {
            self.name: F.cross_entropy(similarity / self.temperature, torch.arange(len(q), device=q.device)),
            "cross_entropy": F.cross_entropy(found.logits, labels),
            "crop_cross_entropy": F.cross_entropy(cropped.logits, labels),
        }
