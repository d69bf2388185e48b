"""The audit's statements with their pictures and tables: in a notebook, as plain text, and as one web page."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pandas as pd
from PIL import Image
from skimage.segmentation import find_boundaries
from torch import Tensor, nn

import subreg_lib as sr
from subreg_lib.attribution.regions import colours, label_maps
from subreg_lib.models.heads import class_names, readable
from subreg_lib.models.preprocessing import preprocessing_of
from subreg_lib.models.runtime import inference
from subreg_lib.shortcuts import evidence
from subreg_lib.storage import atomic
from subreg_lib.study.plots import VIEWS
from subreg_lib.study.tables import Table
from subreg_lib.study.verdict import Statement, outcome
from subreg_lib.transforms import as_transforms

type Tile = tuple[str, str]  # a JPEG in base 64, and its caption
MACROS: Any = jinja2.Template(Path(__file__).with_suffix(".html").read_text("utf-8"), autoescape=True).module


def tile(pixels: np.ndarray, caption: str, selection: np.ndarray | None = None) -> Tile:
    if selection is not None:
        pixels = np.where(selection[..., None], pixels, pixels // 2)
        pixels[find_boundaries(np.pad(selection, 1))[1:-1, 1:-1]] = 255, 230, 0
    (picture := Image.fromarray(pixels)).thumbnail((168, 168))
    picture.save(buffer := io.BytesIO(), "jpeg", quality=80)
    return base64.b64encode(buffer.getvalue()).decode(), caption


@dataclass(frozen=True)
class Pictures:
    """Tiles of the pictures, as this model sees them."""

    model: nn.Module
    data: sr.Dataset
    config: sr.Config

    def _load(self, name: str) -> Tensor:
        records = [record for record in self.data.test.records if record.name == name]
        return sr.load_batch(self.model, replace(self.data.test, records=records)).images

    def _pixels(self, batch: Tensor) -> np.ndarray:
        return (255 * colours(self.model, batch))[0].expand(3, -1, -1).permute(1, 2, 0).byte().cpu().numpy()

    def mistakes(self, rows: pd.DataFrame) -> list[Tile]:
        """The surest ones, and then right answers."""
        chosen = rows.sort_values(["correct", "probability"], ascending=[True, False]).head(5)
        return [tile(self._pixels(self._load(row.image)), outcome(row)) for _, row in chosen.iterrows()]

    def selections(self, row: pd.Series, moves: Sequence[str], title: str = "original") -> list[Tile]:
        """Drawn from the picks that were scored, so a picture cannot disagree with its figure."""
        image = self._load(row.image)
        regions = label_maps(self.model, image, self.config.regions, self.config.grid).cpu()
        views = [(image, regions, row.order, title)]
        for move in as_transforms(moves):
            caption = f"{VIEWS[move.name]}: overlap {row[f'{move.name}_iou']:.0%}"
            views.append((move(image), move.labels(regions), row[f"{move.name}_order"], caption))
        return [tile(self._pixels(x), text, np.isin(cut[0], np.int_(order.split()))) for x, cut, order, text in views]

    def patches(self, name: str, repaired: nn.Module | None = None) -> list[Tile]:
        """A class's strongest patches on other classes' pictures: with their source, or with a repair's answers."""
        found, label = evidence(self.model, self.data, name, 3, config=self.config), readable(name)
        if repaired is None:
            captions = (f"pasted: {'' if fooled else 'not '}taken for {label}" for fooled in found.fooled)
            source = [tile(found.donors[0], label), tile(found.patches[0], "the patch that the model needs most")]
            return source + list(map(tile, found.hijacked, captions, strict=True))
        with inference(repaired, self.config.precision) as net:
            seen = (preprocessing_of(repaired).normalize(Image.fromarray(x))[None] for x in found.hijacked)
            guesses = class_names(repaired, [int(net.predict(x.to(net.device)).argmax()) for x in seen])
        return [tile(x, f"now taken for {guess}") for x, guess in zip(found.hijacked, guesses, strict=True)]


@dataclass(frozen=True, repr=False)
class Report:
    """With statements alone, it is a part of one."""

    statements: Sequence[Statement]
    title: str = ""
    notes: Sequence[str] = ()

    @property
    def advice(self) -> str:
        return " ".join(dict.fromkeys(one.advice for one in self.statements if one.advice)) or "Nothing."

    def write(
        self, folder: Path, tables: Sequence[Table], sections: Mapping[str, Any], asked: Mapping[str, Any]
    ) -> Path:
        with atomic(page := folder / "report.html") as scratch:
            scratch.write_text(MACROS.page(self, [t.write(folder) for t in tables], sections, asked), "utf-8")
        return page

    def _repr_html_(self) -> str:
        return str(MACROS.verdict(self))

    def __repr__(self) -> str:
        lines = [f"{one.question} {one.answer} {one.reason}" for one in self.statements]
        return "\n\n".join(
            [self.title, *lines, f"What to do next. {self.advice}", *self.notes] if self.title else lines
        )
