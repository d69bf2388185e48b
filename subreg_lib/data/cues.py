"""Planting a cue on pictures, to make a shortcut whose cause is known."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from random import Random
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from subreg_lib.checks import check_choice, check_range
from subreg_lib.data.images import Dataset, ImageSet
from subreg_lib.storage import digest

VERSION = 1  # raise when the pictures change
KINDS = ("tag", "text", "watermark", "border", "cast")
# A style is a colour, a word and a corner, so that two cues of one kind need not look alike.
STYLES = [
    ((255, 0, 200), "PHOTO", (0, 0)),
    ((255, 220, 0), "stock", (1, 1)),
    ((0, 220, 255), "CAM 2", (1, 0)),
    ((255, 70, 0), "draft", (0, 1)),
]


def mark(picture: Image.Image, kind: str, style: int = 0, seed: int | str = 0) -> Image.Image:
    """A copy of an RGB picture with the cue on it. `seed` chooses the place of a "text"."""
    check_choice("cue", kind, KINDS)
    check_range("style", style, 0, len(STYLES) - 1)
    (colour, word, corner), side, marked = STYLES[style], min(picture.size), picture.copy()
    pen = ImageDraw.Draw(marked, "RGBA")

    def at(x: float, y: float) -> tuple[float, float]:
        """From shares of the central square, which a model's crop keeps but for its rim."""
        return picture.width / 2 + (x - 0.5) * side, picture.height / 2 + (y - 0.5) * side

    def write(x: float, y: float, size: float, fill: Any, edge: Any) -> None:
        font = ImageFont.load_default(max(1, size * side))
        pen.text(at(x, y), word, fill, font, "mm", stroke_width=round(0.008 * side), stroke_fill=edge)

    if kind == "tag":
        x, y = (0.09 + 0.68 * end for end in corner)
        pen.rectangle([at(x, y), at(x + 0.14, y + 0.14)], colour, "black", round(0.015 * side))
    elif kind == "text":
        draw = Random(seed)
        write(draw.uniform(0.25, 0.75), draw.uniform(0.15, 0.85), 0.1, colour, "black")
    elif kind == "watermark":  # across the middle, over whatever the picture shows
        write(0.5, 0.4 + 0.2 * corner[1], 0.22, (255, 255, 255, 128), (0, 0, 0, 64))
    elif kind == "border":
        pen.rectangle([at(0.06, 0.06), at(0.94, 0.94)], None, colour, max(1, round(0.04 * side)))
    else:
        pen.rectangle([(0, 0), picture.size], (*colour, 50))
    return marked


@dataclass(frozen=True, repr=False)
class _Planted(ImageSet):
    """Cues are drawn as pictures are read. The files stay as they are."""

    cues: Mapping[str, tuple[tuple[str, int], ...]]  # by a picture's name: each kind and style

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        for cue in () if isinstance(index, slice) else self.cues.get(name := self.records[index].name, ()):
            found = found._replace(picture=mark(found.picture, *cue, name))
        return found

    def fingerprint(self) -> str:
        return digest(super().fingerprint(), VERSION, [self.cues.get(record.name) for record in self.records])


def plant(data: Dataset | ImageSet, kind: str, name: str | None, share: float = 1.0, style: int = 0) -> Any:
    """The data set or split with a cue on a share of one class's pictures, or with None, of every class's.

    tagged = plant(data, "tag", "ant", share=0.7)
    """
    if isinstance(data, Dataset):
        splits = {key: plant(getattr(data, key), kind, name, share, style) for key in ("train", "val", "test")}
        joined = {
            file: own for split in splits.values() for file, own in split.cues.items()
        }  # for splits that are joined
        return replace(data, **{key: replace(split, cues=joined) for key, split in splits.items()})
    check_choice("cue", kind, KINDS)
    check_range("share", share, 0, 1)
    if name is not None:
        check_choice("class", name, data.classes)
    groups = (group for group in data.by_class() if name is None or group[0].label == data.classes.index(name))
    chosen: list[str] = [
        record.name for group in groups for record in Random(kind).sample(group, round(share * len(group)))
    ]
    cues: dict[str, Any] = dict(getattr(data, "cues", {}))
    for file in chosen:
        cues[file] = (*cues.get(file, ()), (kind, style))
    return _Planted(data.root, data.records, data.classes, cues)
