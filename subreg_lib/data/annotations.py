"""Boxes from the XML files of ImageNet and Pascal VOC, COCO's JSON, and Kaggle's CSV files."""

import csv
import math
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from subreg_lib.storage import read_json

type Box = tuple[float, float, float, float]  # x0, y0, x1, y1 in pixels
type Frame = tuple[float, float] | None  # the width and height that boxes were drawn on, if it is stated


class Item(NamedTuple):
    name: str
    box: Box
    difficult: bool = False


class Annotation(NamedTuple):
    items: list[Item]
    frame: Frame

    def boxes(self, name: str | None) -> tuple[Box, ...]:
        """Those of one class, or all."""
        return tuple(item.box for item in self.items if name is None or folded(item.name) == folded(name))

    def main_class(self) -> str | None:
        """That of the largest object, preferring those not marked difficult."""

        def rank(item: Item) -> tuple[bool, float]:
            return not item.difficult, (item.box[2] - item.box[0]) * (item.box[3] - item.box[1])

        return max(self.items, key=rank).name if self.items else None


def folded(text: str) -> str:
    """The same for texts that differ only in letter case, spacing, or how accents are encoded."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def as_box(corners: Iterable[Any]) -> Box:
    x0, y0, x1, y1 = box = tuple(map(float, corners))
    if not all(map(math.isfinite, box)) or x1 < x0 or y1 < y0:
        raise ValueError(f"the box {box} is not left, top, right, bottom")
    return x0, y0, x1, y1


def as_frame(width: Any, height: Any) -> Frame:
    frame = float(width or 0), float(height or 0)
    return frame if min(frame) > 0 else None


def read_xml(path: Path) -> Annotation:
    """An object's parts are not objects."""
    try:
        root = ElementTree.parse(path).getroot()
        items = [
            Item(
                item.findtext("name", "").strip(),
                as_box(item.findtext(f"bndbox/{key}", "") for key in ("xmin", "ymin", "xmax", "ymax")),
                item.findtext("difficult", "").strip() == "1",
            )
            for item in root.findall("object")
        ]
        return Annotation(items, as_frame(root.findtext("size/width"), root.findtext("size/height")))
    except ElementTree.ParseError as error:
        raise ValueError(f"Cannot read the annotation {path}: {error}") from None
    except ValueError as error:
        raise ValueError(f"The annotation {path} has a missing or bad size or box corner: {error}") from None


def read_coco(path: Path) -> dict[str, Annotation]:
    """By file name. A crowd's box is left out: it outlines an area, not an object."""
    coco = read_json(path)
    try:
        names = {category["id"]: category["name"].strip() for category in coco["categories"]}
        found = {i["id"]: Annotation([], as_frame(i.get("width"), i.get("height"))) for i in coco["images"]}
        for item in coco["annotations"]:
            if not item.get("iscrowd"):
                x, y, width, height = map(float, item["bbox"])
                box = as_box((x, y, x + width, y + height))
                found[item["image_id"]].items.append(Item(names[item["category_id"]], box))
        return {image["file_name"].replace("\\", "/"): found[image["id"]] for image in coco["images"]}
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"{path} does not fit COCO's images, annotations and categories: {error!r}") from None


def read_kaggle_boxes(root: Path, split: str) -> dict[str, tuple[str, tuple[Box, ...]]]:
    """Each image's class and that class's boxes, from rows of `id,synset x0 y0 x1 y1 synset ...`."""
    path = root / f"LOC_{split}_solution.csv"
    if not path.exists():
        return {}
    found = {}
    with path.open(newline="", encoding="utf-8-sig") as file:
        rows = csv.DictReader(file)
        for row in rows:
            if not any(row.values()):
                continue
            try:
                words = row["PredictionString"].split()
                objects = [words[start : start + 5] for start in range(0, len(words), 5)]
                boxes = [(float(a), float(b), float(c), float(d)) for name, a, b, c, d in objects if name == words[0]]
                found[row["ImageId"].strip()] = words[0], tuple(boxes)
            except KeyError, ValueError, IndexError, AttributeError:
                raise ValueError(
                    f"Line {rows.line_num} of {path} does not fit Kaggle's columns ImageId,PredictionString."
                ) from None
    return found
