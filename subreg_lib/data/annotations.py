"""Boxes from the XML files of ImageNet and Pascal VOC, and from Kaggle's CSV files."""

import csv
from pathlib import Path
from typing import TypeAlias
from xml.etree import ElementTree

Box: TypeAlias = tuple[float, float, float, float]  # x0, y0, x1, y1 in pixels


def _parse(path: Path) -> ElementTree.Element:
    try:
        return ElementTree.parse(path).getroot()
    except ElementTree.ParseError as error:
        raise ValueError(f"Cannot read the annotation {path}: {error}") from None


def read_xml_label(path: Path) -> str:
    if not (name := _parse(path).findtext("object/name", "").strip()):
        raise ValueError(f"The annotation {path} names no object.")
    return name


def read_xml_boxes(path: Path, name: str, size: tuple[int, int]) -> tuple[Box, ...]:
    """The boxes of class `name`, rescaled to a picture of this (width, height). No file means no boxes."""
    if not path.exists():
        return ()
    root = _parse(path)
    try:
        stated = [float(root.findtext(f"size/{side}") or 0) for side in ("width", "height")]
        x, y = (actual / (side or actual) for actual, side in zip(size, stated, strict=True))
        corners = [
            [float(item.findtext(f"bndbox/{key}", "")) for key in ("xmin", "ymin", "xmax", "ymax")]
            for item in root.findall("object")
            if item.findtext("name", "").strip() == name
        ]
    except ValueError:
        raise ValueError(f"The annotation {path} has a size or box corner that is missing or not a number.") from None
    return tuple((x0 * x, y0 * y, x1 * x, y1 * y) for x0, y0, x1, y1 in corners)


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
            except (KeyError, ValueError, IndexError, AttributeError):
                raise ValueError(
                    f"Line {rows.line_num} of {path} does not fit Kaggle's columns ImageId,PredictionString."
                ) from None
    return found
