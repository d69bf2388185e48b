"""How well the regions picked in an image agree with those picked in a transformed copy."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from subreg_lib.attribution.paths import SearchPath

QUARTER = 0.25
type Mask = NDArray[np.bool_]


def iou(a: Mask, b: Mask) -> float:
    return int((a & b).sum()) / max(1, int((a | b).sum()))


def selection(path: SearchPath, threshold: float) -> Mask:
    return path.mask(path.stop(threshold))


def first_quarter(path: SearchPath) -> Mask:
    """The first picks that cover a quarter of the image, whatever the model's confidence."""
    return path.mask(int((path.area >= QUARTER).argmax()))


def stability(a: Mask, b: Mask) -> float:
    """Paper A's: the overlap, discounted by the area, since selecting everything always agrees."""
    return iou(a, b) * float(1 - (a.mean() + b.mean()) / 2)


def chance_iou(masks: Sequence[Mask], others: Sequence[Mask]) -> list[float]:
    """Each mask's mean overlap with those of the other images: what always picking the centre gets for free."""
    if len(masks) < 2:
        return [np.nan]
    a, b = (np.array(group, np.float32).reshape(len(group), -1) for group in (masks, others))
    shared = (a @ b.T).astype(float)
    ious = shared / np.maximum(1, a.sum(1)[:, None] + b.sum(1) - shared)
    return ((ious.sum(1) - ious.diagonal()) / (len(masks) - 1)).tolist()
