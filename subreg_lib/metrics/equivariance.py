"""Whether a map moves with its image (paper B, Figure 1)."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

ZOOM = 1.25


def flip(x: Tensor) -> Tensor:
    return x.flip(-1)


def rotate(x: Tensor) -> Tensor:
    """A quarter turn anticlockwise, stretched back to the input's shape if that is not square."""
    return F.interpolate(x.rot90(1, (-2, -1)), x.shape[-2:], mode="bilinear")


def zoom(x: Tensor) -> Tensor:
    matrix = (torch.eye(2, 3) / ZOOM).to(x).expand(len(x), -1, -1)
    return F.grid_sample(x, F.affine_grid(matrix, list(x.shape), False), padding_mode="border", align_corners=False)


# Each takes (batch, channel, height, width), so it serves images, maps and box masks alike.
TRANSFORMS: dict[str, Callable[[Tensor], Tensor]] = {"flip": flip, "rotate": rotate, "zoom": zoom}


def correlation(a: Tensor, b: Tensor) -> float:
    """Pearson's r between two maps in [0, 1]; NaN if either is flat, rounding aside."""
    pair = torch.stack([a.flatten(), b.flatten()]).double()
    return float(pair.corrcoef()[0, 1]) if pair.std(1).min() > 1e-6 else float("nan")
