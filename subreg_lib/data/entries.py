"""From pictures with class and split names, wherever those were read, to a data set."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from subreg_lib.data.annotations import Box, Frame, folded
from subreg_lib.data.images import UNLABELLED, Dataset, ImageSet, Record

SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(("val", "valid", "validation"), "val")


class Entry(NamedTuple):
    name: str
    label: str | None = None
    split: str = "train"
    boxes: tuple[Box, ...] | str = ()
    frame: Frame = None


def assemble(root: Path, entries: Sequence[Entry], classes: Sequence[str] | None = None) -> Dataset:
    """Classes are in sorted order unless given. Unlabelled pictures are test images."""
    classes = classes or sorted({entry.label for entry in entries if entry.label is not None})
    spelling: dict[str, str] = {}
    for name in classes:
        if (other := spelling.setdefault(folded(name), name)) != name:
            raise ValueError(f"The classes {other!r} and {name!r} in {root} look like one class. Spell it one way.")

    index = {name: number for number, name in enumerate(classes)}
    splits: dict[str, list[Record]] = {"train": [], "val": [], "test": [], "": []}
    for name, label, split, boxes, frame in sorted(entries, key=lambda entry: entry.name):
        record = Record(name, UNLABELLED if label is None else index[label], boxes, frame)
        splits["" if label is None else split].append(record)
    train, val, test, unlabelled = splits.values()
    if not test:  # as in ImageNet, the validation images are then the test split
        val, test = [], val
    if not test:
        train, test = (list(part.records) for part in ImageSet(root, train, classes).carve())
    return Dataset.from_records(root, classes, train, test + unlabelled, val)
