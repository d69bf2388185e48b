"""An ordering of an image's regions, with the target's probability along it."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from subreg_lib.attribution.regions import renumber
from subreg_lib.attribution.scores import consistency
from subreg_lib.attribution.views import Views
from subreg_lib.shapes import LabelMaps, Maps

SELECTED = 3 / 16  # about the share of its regions that a search selects, on a fine-tuned model


@dataclass(frozen=True)
class SearchPath:
    """Entry j of a curve is its value after j picks. A search that stopped early has only the first picks."""

    regions: NDArray[np.int64]  # (height, width), ids from 0
    order: NDArray[np.int64]
    kept: NDArray[np.float64]  # the target's probability with only the picks shown
    removed: NDArray[np.float64]  # ... and with them hidden; NaN where nothing needed it

    @property
    def area(self) -> NDArray[np.float64]:
        pixels = np.bincount(self.regions.ravel(), minlength=self.order.max(initial=0) + 1)[self.order]
        return np.concatenate([[0], pixels.cumsum()]) / self.regions.size

    def reaches(self, threshold: float) -> bool:
        return bool((self.kept[1:] >= threshold).any())

    def stop(self, threshold: float) -> int:
        """The length of the selection: the first picks that reach the threshold, or else all."""
        return int((self.kept[1:] >= threshold).argmax()) + 1 if self.reaches(threshold) else len(self.order)

    def mask(self, picks: int) -> NDArray[np.bool_]:
        return np.isin(self.regions, self.order[:picks])

    def heatmap(self) -> NDArray[np.float32]:
        """Pick j gets the share of the whole gain that was still missing: (u* - u_(j-1)) / (u* - u_0).

        u_j is the best consistency + collaboration within j picks. u* is the whole image's, or the path's best if
        that is higher. So the first pick has 1, and a region that suffices leaves no heat for the rest.
        """
        best = np.maximum.accumulate(self.kept + 1 - self.removed)
        missing = max(self.removed[0] + 1 - self.kept[0], best[-1]) - best[:-1]
        heat = np.zeros(self.regions.max() + 1, np.float32)
        heat[self.order] = missing / (missing[0] or 1)
        return heat[self.regions]

    def insertion(self) -> float:
        return float(np.trapezoid(self.kept, self.area))

    def deletion(self) -> float:
        return float(np.trapezoid(self.removed, self.area))


def heatmaps(paths: list[SearchPath]) -> Maps:
    return torch.from_numpy(np.array([path.heatmap() for path in paths]))


def rank_regions(maps: Maps, regions: LabelMaps) -> LabelMaps:
    """Number the regions by their mean heat, hottest first. The lowest id wins a tie."""
    ids = renumber(regions.cpu()).flatten(1)
    cold = maps.new_full((len(ids), int(ids.max()) + 1), -1)
    means = cold.scatter_reduce(1, ids, maps.flatten(1), "mean", include_self=False)
    return means.argsort(dim=1, descending=True, stable=True).argsort(1).gather(1, ids).view_as(maps)


def rank_pixels(maps: Maps, steps: int) -> LabelMaps:
    """Cut dense maps into `steps` regions of equal size, hottest first. Ties go in reading order."""
    rank = maps.flatten(1).argsort(dim=1, descending=True, stable=True).argsort(1)
    return (rank * steps // rank.shape[1]).view_as(maps)


def trace(views: Views, *, deletion: bool = True) -> list[SearchPath]:
    """The paths that take the regions in the order of their ids."""
    (batch, steps), device = views.pixels.shape, views.pixels.device
    image = torch.arange(batch, device=device).repeat_interleave(steps + 1)
    keep = torch.ones(steps + 1, steps, dtype=torch.bool, device=device).tril(-1).repeat(batch, 1)

    def curves(keep: torch.Tensor) -> NDArray[np.float64]:
        return consistency(views.logits(image, keep), views.targets[image]).view(batch, -1).cpu().double().numpy()

    kept = curves(keep)
    removed = curves(~keep) if deletion else np.full_like(kept, np.nan)
    each = zip(views.regions.cpu().numpy(), kept, removed, strict=True)
    # An image with fewer regions than the others has a shorter path.
    return [SearchPath(ids, np.arange(n := ids.max() + 1), a[: n + 1], b[: n + 1]) for ids, a, b in each]
