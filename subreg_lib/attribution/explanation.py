"""The result of explaining one image."""

import io
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
lazy from matplotlib import colormaps
lazy from matplotlib.figure import Figure

from subreg_lib.attribution.paths import SearchPath
from subreg_lib.attribution.search import Search
from subreg_lib.checks import check_choice
from subreg_lib.data.pictures import as_viewed, read_image
from subreg_lib.storage import atomic


def _heated(picture: Any, heatmap: NDArray[np.float32]) -> NDArray[np.uint8]:
    return (0.4 * np.asarray(picture) + 0.6 * colormaps["inferno"](heatmap, bytes=True)[..., :3]).astype(np.uint8)


@dataclass(frozen=True, repr=False, eq=False)
class Explanation:
    """A heat map for one class. What comes from a search is None for a dense map."""

    heatmap: NDArray[np.float32]  # (height, width), in [0, 1]
    target: int
    label: str
    picture: NDArray[np.uint8]  # (height, width, 3): what the model saw
    method: str
    precision: str
    regions: NDArray[np.int64] | None = None  # the label map
    path: SearchPath | None = None  # the curves along the order
    search: str | None = None
    threshold: float = Search.threshold
    agreement: float | None = None  # with smooth=: the correlation between the maps of two halves of the copies
    source: Any = None  # the path, PIL image or array that was given
    window: Callable[[tuple[int, int]], tuple[float, ...]] | None = None  # from its size, the part that the model saw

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
        return self.path.insertion() if self.path and self.path.area[-1] == 1 else None

    @property
    def deletion(self) -> float | None:
        return self.path.deletion() if self.path and self.insertion is not None else None

    def overlay(self) -> NDArray[np.uint8]:
        """The heat map over the picture."""
        return _heated(self.picture, self.heatmap)

    def on_original(self) -> Image.Image:
        """The heat map on the uncropped photograph. What the model did not see is pale grey."""
        if self.window is None:  # a tensor is its own original
            return Image.fromarray(self.overlay())
        source = Image.fromarray(self.source) if isinstance(self.source, np.ndarray) else self.source
        photograph = read_image(source) if isinstance(source, Path) else as_viewed(source)
        x0, y0, x1, y1 = map(round, self.window(photograph.size))
        seen = photograph.crop((x0, y0, x1, y1))
        heat = np.asarray(Image.fromarray(self.heatmap).resize(seen.size, Image.Resampling.BILINEAR))
        result = photograph.convert("L").point(lambda grey: 128 + grey // 2).convert("RGB")
        result.paste(Image.fromarray(_heated(seen, heat)), (x0, y0))
        return result

    def cutout(self, picks: int | None = None) -> NDArray[np.uint8]:
        """The picture, dimmed outside the first picks (by default the selection)."""
        if self.path is None:
            raise ValueError(f"Only a search selects regions; this is a {self.method} map.")
        shown = self.path.mask(self.path.stop(self.threshold) if picks is None else picks)
        return np.where(shown[..., None], self.picture, self.picture // 4)

    def save(self, file: str | os.PathLike[str]) -> None:
        """The figure as .png, .jpg, .pdf or .svg; or as .npz the numbers, which `Explanation.load` reads."""
        file = Path(file).expanduser()
        check_choice("file type", kind := file.suffix.lower(), (".png", ".jpg", ".jpeg", ".pdf", ".svg", ".npz"))
        if isinstance(self.source, Path) and file.resolve() == self.source.resolve():
            raise FileExistsError(f"{file} is the photograph that was explained. Save under another name.")
        with atomic(file) as scratch, scratch.open("wb") as stream:
            if kind == ".npz":
                plain, arrays = self.to_parts()
                np.savez_compressed(stream, fields=json.dumps(plain), **arrays)
            else:
                self._figure().savefig(stream, format=kind[1:], dpi=150)

    @classmethod
    def load(cls, file: str | os.PathLike[str]) -> Explanation:
        with np.load(Path(file).expanduser(), allow_pickle=False) as stored:
            arrays = dict(stored)
        return cls.from_parts(json.loads(str(arrays.pop("fields"))), arrays)

    def to_parts(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The plain fields and the arrays, without the original photograph."""
        fields = {name: value for name, value in vars(self).items() if name not in ("path", "source", "window")}
        fields |= {f"path.{name}": curve for name, curve in (vars(self.path) if self.path else {}).items()}
        arrays = {name: value for name, value in fields.items() if isinstance(value, np.ndarray)}
        return {name: value for name, value in fields.items() if name not in arrays}, arrays

    @classmethod
    def from_parts(cls, plain: Mapping[str, Any], arrays: Mapping[str, Any]) -> Explanation:
        fields: dict[str, Any] = {**plain, **arrays, "heatmap": arrays["heatmap"].astype(np.float32)}
        curves = {name.removeprefix("path."): fields.pop(name) for name in arrays if name.startswith("path.")}
        fields["path"] = SearchPath(**curves) if curves else None
        return cls(**fields)

    def __repr__(self) -> str:
        area = "" if self.area is None else f", area={self.area:.2f}"
        return f"Explanation({self.method}, target={self.target} {self.label!r}{area})"

    def _repr_png_(self) -> bytes:
        self._figure().savefig(buffer := io.BytesIO(), format="png", dpi=90)
        return buffer.getvalue()

    def _figure(self) -> Figure:
        panels = [(self.label, self.picture), (f"{'search' if self.path else self.method} heat map", self.overlay())]
        if self.path:
            panels.append((f"selection, {self.area:.0%} of the area", self.cutout()))
        figure = Figure((2.6 * len(panels), 2.9), layout="constrained")
        for axes, (title, picture) in zip(figure.subplots(1, len(panels)), panels, strict=True):
            axes.imshow(picture)
            axes.set_title(title, fontsize=9, parse_math=False)
            axes.set_axis_off()
        return figure
