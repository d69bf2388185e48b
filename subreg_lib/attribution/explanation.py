"""The result of explaining one image."""

import io
from dataclasses import dataclass

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from numpy.typing import NDArray

from subreg_lib.attribution.paths import THRESHOLD, Path


@dataclass(frozen=True, repr=False, eq=False)
class Explanation:
    """A heat map for one class. The fields from `regions` on come from a search, and are None for a dense map."""

    heatmap: NDArray[np.float32]  # (height, width), in [0, 1]
    target: int
    label: str
    picture: NDArray[np.uint8]  # (height, width, 3): what the model saw
    method: str
    precision: str
    regions: NDArray[np.int64] | None = None  # the label map
    path: Path | None = None  # the curves along the order
    search: str | None = None
    threshold: float = THRESHOLD

    @property
    def order(self) -> NDArray[np.int64] | None:
        """Region ids in the order they were picked."""
        return None if self.path is None or self.regions is None else np.unique(self.regions)[self.path.order]

    @property
    def selected(self) -> NDArray[np.int64] | None:
        """The first picks that bring the target's probability to the threshold; all of them if none do."""
        order = self.order
        return None if self.path is None or order is None else order[: self.path.stop(self.threshold)]

    @property
    def area(self) -> float | None:
        return None if self.path is None else float(self.path.area[self.path.stop(self.threshold)])

    @property
    def insertion(self) -> float | None:
        return self.path.insertion() if self.path and not np.isnan(self.path.removed).any() else None

    @property
    def deletion(self) -> float | None:
        return self.path.deletion() if self.path and self.insertion is not None else None

    def overlay(self) -> NDArray[np.uint8]:
        """The heat map over the picture."""
        heat = colormaps["inferno"](self.heatmap, bytes=True)[..., :3]
        return (0.4 * self.picture + 0.6 * heat).astype(np.uint8)

    def cutout(self, picks: int | None = None) -> NDArray[np.uint8]:
        """The picture, dimmed outside the first picks (by default the selection)."""
        if self.path is None:
            raise ValueError(f"Only a search selects regions; this is a {self.method} map.")
        shown = self.path.mask(self.path.stop(self.threshold) if picks is None else picks)
        return np.where(shown[..., None], self.picture, self.picture // 4)

    def __repr__(self) -> str:
        area = "" if self.area is None else f", area={self.area:.2f}"
        return f"Explanation({self.method}, target={self.target} {self.label!r}{area})"

    def _repr_png_(self) -> bytes:
        panels = [(self.label, self.picture), (f"{self.method} heat map", self.overlay())]
        if self.path:
            panels.append((f"selection, {self.area:.0%} of the area", self.cutout()))
        figure = Figure((2.6 * len(panels), 2.9), layout="constrained")
        for axes, (title, picture) in zip(figure.subplots(1, len(panels)), panels, strict=True):
            axes.imshow(picture)
            axes.set_title(title, fontsize=9, parse_math=False)
            axes.set_axis_off()
        figure.savefig(buffer := io.BytesIO(), format="png", dpi=90)
        return buffer.getvalue()
