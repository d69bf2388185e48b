"""Boxes from the XML files of ImageNet and Pascal VOC, COCO's JSON, and Kaggle's CSV files."""

import csv
import json
import math
import unicodedata
from collections.abc import Iterable
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from subreg_lib.data.text import read_text

type Box = tuple[float, float, float, float]  # x0, y0, x1, y1 in pixels
type Frame = tuple[float, float] | None  # the width and height that boxes were drawn on, if it is stated

FLAGS = dict.fromkeys(("1", "1.0", "true", "yes"), True) | dict.fromkeys(("0", "0.0", "false", "no"), False)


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


def as_box(numbers: Iterable[Any], extent: bool = False) -> Box:
    """From two corners; with `extent`, from the top left corner, the width and the height."""
    x0, y0, x1, y1 = given = tuple(map(float, numbers))
    if extent:
        x1, y1 = x0 + x1, y0 + y1
    if not all(map(math.isfinite, given)) or x1 < x0 or y1 < y0:
        raise ValueError(f"the box {given} is not left, top, {'width, height' if extent else 'right, bottom'}")
    if 0 < max(given) < 1.5:  # a share passes 1 where its box passes the edge
        raise ValueError(f"the box {given} looks like shares of the picture's size. Give it in pixels")
    return x0, y0, x1, y1


def check_units(annotations: dict[str, Annotation], source: Path) -> dict[str, Annotation]:
    """One box cannot show that it is in percent, or holds corners in place of a size, but many together do."""
    boxes = [(*item.box, *one.frame) for one in annotations.values() if one.frame for item in one.items]
    if sum(min(box[4:]) >= 200 for box in boxes) >= 20 and all(max(box[:4]) <= 100 for box in boxes):
        raise ValueError(f"The boxes in {source} all end within 100 px, as percentages do. Give them in pixels.")
    past_the_edge = sum(x1 > 1.1 * width or y1 > 1.1 * height for _, _, x1, y1, width, height in boxes)
    as_corners = all(x0 < x1 - x0 <= width and y0 < y1 - y0 <= height for x0, y0, x1, y1, width, height in boxes)
    if as_corners and past_the_edge >= max(3, len(boxes) / 10):
        raise ValueError(f"The boxes in {source} fit their pictures only as corners. Give left, top, width, height.")
    return annotations


def as_frame(width: Any, height: Any) -> Frame:
    frame = float(width or 0), float(height or 0)
    return frame if min(frame) > 0 else None


def read_xml(path: Path) -> Annotation:
    """An object's parts are not objects."""
    try:
        root = ElementTree.fromstring(read_text(path).lstrip())
        items = [
            Item(
                item.findtext("name", "").strip(),
                as_box(item.findtext(f"bndbox/{key}", "") for key in ("xmin", "ymin", "xmax", "ymax")),
                FLAGS.get(folded(item.findtext("difficult", "")), False),
            )
            for item in root.findall(".//object")
        ]
        return Annotation(items, as_frame(root.findtext("size/width"), root.findtext("size/height")))
    except (ElementTree.ParseError, ValueError) as error:
        raise ValueError(f"Cannot read the annotation {path}: {error}") from None


def read_coco(path: Path) -> dict[str, Annotation]:
    """By file name. A crowd's box is left out: it outlines an area, not an object."""
    text = read_text(path)
    try:
        coco = json.loads(text)
        names = {str(category["id"]): str(category["name"]).strip() for category in coco["categories"]}
        found = {str(i["id"]): Annotation([], as_frame(i.get("width"), i.get("height"))) for i in coco["images"]}
        for item in coco["annotations"]:
            if not FLAGS[str(item.get("iscrowd") or 0).lower()]:
                box = as_box(item["bbox"], extent=True)
                found[str(item["image_id"])].items.append(Item(names[str(item["category_id"])], box))
        by_name = {image["file_name"].replace("\\", "/"): found[str(image["id"])] for image in coco["images"]}
        if not len(found) == len(by_name) == len(coco["images"]) or len(names) < len(coco["categories"]):
            raise ValueError("an id or a file name is listed twice")
        return by_name
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"{path} does not fit COCO's images, annotations and categories: {error!r}") from None


def read_kaggle_boxes(root: Path, split: str) -> dict[str, tuple[str, tuple[Box, ...]]]:
    """Each image's class and that class's boxes, from rows of `id,synset x0 y0 x1 y1 synset ...`."""
    path, found = root / f"LOC_{split}_solution.csv", {}
    rows = csv.DictReader(read_text(path).splitlines() if path.exists() else [], strict=True)
    try:
        for row in (row for row in rows if any(row.values())):
            words = row["PredictionString"].split()
            objects = batched(words, 5, strict=True)
            boxes = [(float(a), float(b), float(c), float(d)) for name, a, b, c, d in objects if name == words[0]]
            found[row["ImageId"].strip()] = words[0], tuple(boxes)
    except KeyError, ValueError, IndexError, AttributeError, csv.Error:
        raise ValueError(f"Line {rows.line_num} of {path} does not fit Kaggle's ImageId,PredictionString.") from None
    return found
