"""From pictures with class and split names, wherever those were read, to a data set."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from subreg_lib.data.annotations import Box, Frame, folded
from subreg_lib.data.images import UNLABELLED, Dataset, ImageSet, Record
from subreg_lib.data.pictures import read_image
from subreg_lib.data.splits import RANKS
from subreg_lib.storage import files_digest

NUMBER = re.compile(r"[-+]?\d+(\.\d+)?(e[-+]?\d+)?", re.IGNORECASE)


class Entry(NamedTuple):
    name: str
    label: str | None = None
    split: str = "train"
    boxes: tuple[Box, ...] | str = ()
    frame: Frame = None


def without_copies(root: Path, entries: Sequence[Entry]) -> Sequence[Entry]:
    """A picture that is in several splits, byte for byte, stays only in the last of train, val and test."""
    rank = {entry.name: RANKS[entry.split] for entry in entries if entry.label is not None}
    if len(set(rank.values())) < 2:
        return entries
    alike = defaultdict(list)  # comparing only files of one size, and one class or name, spares reading them all
    for entry in (entry for entry in entries if entry.name in rank):
        for key in (entry.label, os.path.basename(entry.name)):
            alike[key, os.path.getsize(f"{root}/{entry.name}")].append(entry.name)
    content = cache(lambda name: files_digest(root, [name]))
    suspects = {name for names in alike.values() if len({rank[name] for name in names}) > 1 for name in names}
    last = {content(name): name for name in sorted(suspects, key=rank.__getitem__)}
    blank = cache(lambda name: read_image(root / name).getcolors(1))  # one colour is no particular picture
    copies = {name for name in suspects if rank[name] < rank[kept := last[content(name)]] and not blank(kept)}
    return [entry for entry in entries if entry.name not in copies]


def assemble(root: Path, entries: Sequence[Entry], classes: Sequence[str] | None = None) -> Dataset:
    """Classes are in sorted order unless given. Unlabelled pictures are test images."""
    labels = sorted({entry.label for entry in entries if entry.label is not None})
    numeric = not classes and all(map(NUMBER.fullmatch, labels))  # positions in a head, where 2 comes before 10
    classes = classes or (sorted(labels, key=float) if numeric else labels)
    spelling: dict[str | float, str] = {}
    for name in classes:
        if (other := spelling.setdefault(float(name) if numeric else folded(name), name)) != name:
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
