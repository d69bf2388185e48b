"""How well the selection on an image agrees with the selection on its mirror."""

import numpy as np
from numpy.typing import NDArray

from subreg_lib.attribution.paths import Path

QUARTER = 0.25


def iou(a: NDArray[np.bool_], b: NDArray[np.bool_]) -> float:
    return float((a & b).sum() / (a | b).sum())


def overlap_scores(path: Path, mirrored: Path, threshold: float, *, quarter: bool = True) -> dict[str, float]:
    """Both paths must go on to their selection, and for `quarter` to a quarter of the area."""
    both = (path, mirrored)
    selection, other = (p.mask(p.stop(threshold)) for p in both)
    flip_iou = iou(selection, other[:, ::-1])
    scores = {"flip_iou": flip_iou, "stability": flip_iou * float(1 - (selection.mean() + other.mean()) / 2)}
    if quarter:
        first, others = (p.mask(int((p.area >= QUARTER).argmax())) for p in both)
        scores["quarter_iou"] = iou(first, others[:, ::-1])
    return scores | {"unreached": float(not path.reaches(threshold)), "area": float(selection.mean())}
