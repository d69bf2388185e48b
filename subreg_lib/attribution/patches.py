"""A picture's patch: the cells that say most for a class when each is shown alone, as in the search's first step."""

import torch
from torch import Tensor

from subreg_lib.attribution.regions import label_maps
from subreg_lib.attribution.scores import margin
from subreg_lib.attribution.views import Views
from subreg_lib.models.runtime import Classifier, check_finite
from subreg_lib.shapes import Images, Labels

GRID = 4


def cell_gains(net: Classifier, images: Images, targets: Labels) -> Tensor:
    """(image, cell): the target's log-odds with that cell on a plain ground, less those of the plain ground."""
    views = Views(net, images, targets, label_maps(net.model, images, "grid", GRID), "mean")
    image = torch.arange(len(images), device=net.device).repeat_interleave(GRID**2)
    alone = views.logits(image, torch.eye(GRID**2, dtype=torch.bool, device=net.device).repeat(len(images), 1))
    check_finite(alone)
    return margin(alone, targets[image]).view(len(images), -1) - margin(views.blank(), targets)[:, None]


def patch_of(images: Images, gains: Tensor, most: int, share: float | None = None) -> Tensor:
    """(image, 1, height, width): the `most` best cells. With `share`, only those that gain that much of the best's."""
    place = gains.argsort(dim=1, descending=True, stable=True).argsort(1)
    cells = place < most
    if share is not None:
        cells &= (place == 0) | (gains >= share * gains.amax(1, keepdim=True))
    return pixels_of(images, cells)


def pixels_of(images: Images, cells: Tensor) -> Tensor:
    """From a value for each cell, (image, cell), to one for each pixel, (image, 1, height, width)."""
    return cells[:, label_maps(torch.nn.Identity(), images[:1], "grid", GRID)]
