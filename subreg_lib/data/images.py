"""Labelled sets of pictures."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from pathlib import Path
from typing import NamedTuple, overload
from zlib import crc32

from PIL import Image
from torch import Tensor

from subreg_lib.checks import check_choice, check_range
from subreg_lib.data.annotations import Annotation, Box, Frame, read_xml
from subreg_lib.data.pictures import place_boxes, read_image
from subreg_lib.progress import progress
from subreg_lib.storage import digest, files_digest, home, write_json

VAL_SHARE, VAL_PER_CLASS = 0.1, 50
UNLABELLED = -1


class Record(NamedTuple):
    name: str  # the file, relative to the set's root
    label: int
    boxes: tuple[Box, ...] | str = ()  # or the XML file that may hold them, relative to the root
    frame: Frame = None


class Sample(NamedTuple):
    picture: Image.Image
    label: int
    boxes: Tensor  # (count, 4): x0, y0, x1, y1 in the picture's pixels


@dataclass(frozen=True, repr=False)
class ImageSet:
    """One split. An index reads one Sample; a slice gives a smaller set."""

    root: Path
    records: Sequence[Record]
    classes: Sequence[str]

    def __len__(self) -> int:
        return len(self.records)

    def __repr__(self) -> str:
        return f"ImageSet({len(self)} images, {len(self.classes)} classes)"

    def __iter__(self) -> Iterator[Sample]:
        return (self[index] for index in range(len(self)))

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> ImageSet: ...
    def __getitem__(self, index: int | slice) -> Sample | ImageSet:
        if isinstance(index, slice):
            return replace(self, records=self.records[index])
        name, label, boxes, frame = self.records[index]
        picture = read_image(self.root / name)
        if isinstance(boxes, str):
            annotation = read_xml(self.root / boxes) if (self.root / boxes).exists() else Annotation([], None)
            boxes, frame = annotation.boxes(None if label == UNLABELLED else self.classes[label]), annotation.frame
        return Sample(picture, label, place_boxes(boxes, frame, picture))

    def parts(self, size: int) -> list[ImageSet]:
        return [self[start : start + size] for start in range(0, len(self), size)]

    def by_class(self) -> list[list[Record]]:
        """Each class's records, shuffled in a way that depends on nothing but their names."""
        groups = defaultdict(list)
        for record in sorted(self.records, key=lambda record: crc32(os.fsencode(record.name))):
            groups[record.label].append(record)
        return list(groups.values())

    def of_class(self, name: str) -> ImageSet:
        check_choice("class", name, self.classes)
        label = self.classes.index(name)
        if not (records := [record for record in self.records if record.label == label]):
            raise ValueError(f"The class {name!r} has no images in this split.")
        return replace(self, records=records)

    def spread(self, limit: int | None) -> ImageSet:
        """At most `limit` images, taken from each class in turn. A larger limit adds to a smaller one."""
        check_range("limit", limit, 1)
        if limit is None:
            return self
        turns = chain.from_iterable(zip_longest(*self.by_class()))
        return replace(self, records=[record for record in turns if record is not None][:limit])

    def carve(self) -> tuple[ImageSet, ImageSet]:
        """Split off a tenth of each class (at most 50 images, and never its only one): the rest, then that part."""
        held: set[str] = set()
        for group in self.by_class():
            count = min(max(1, round(VAL_SHARE * len(group))), VAL_PER_CLASS, len(group) - 1)
            held.update(record.name for record in group[:count])
        rest = [record for record in self.records if record.name not in held]
        return replace(self, records=rest), replace(self, records=[r for r in self.records if r.name in held])

    def fingerprint(self) -> str:
        """Changes with the classes, labels, boxes and files' contents, but not when the files are copied or moved."""
        names = [name for r in self.records for name in (r.name, r.boxes) if isinstance(name, str)]
        return digest(list(self.classes), list(self.records), files_digest(self.root, names))

    def check_readable(self) -> None:
        """Read every picture, once for these files, so that bad ones are named now and not hours into a run."""
        checked = home() / "cache" / "readable" / self.fingerprint()
        if checked.exists():
            return

        def fault(index: int) -> str:
            try:
                self[index]
            except (ValueError, OSError) as error:
                return str(error)
            return ""

        with ThreadPoolExecutor() as pool:
            results = pool.map(fault, range(len(self)), buffersize=256)
            faults = [text for text in progress(results, "checking images", len(self)) if text]
        if faults:
            raise ValueError("\n".join(faults[:20]) + f"\n... and {len(faults) - 20} more." * (len(faults) > 20))
        write_json(checked, len(self))


@dataclass(frozen=True, repr=False)
class Dataset:
    train: ImageSet
    val: ImageSet
    test: ImageSet
    synthetic: bool = False  # drawn by subreg, so pictures of it may be published
    natural: bool = False  # a built-in set, whose labels are known to survive a flip and a crop

    @classmethod
    def from_records(
        cls,
        root: Path,
        classes: Sequence[str],
        train: list[Record],
        test: list[Record],
        val: list[Record] | None = None,
    ) -> Dataset:
        """Without `val`, it is carved from the training images."""
        train_set = ImageSet(root, train, classes)
        train_set, val_set = (train_set, ImageSet(root, val, classes)) if val else train_set.carve()
        return cls(train_set, val_set, ImageSet(root, test, classes))

    @property
    def classes(self) -> list[str]:
        return list(self.train.classes)

    def __repr__(self) -> str:
        sizes = f"{len(self.train)} train, {len(self.val)} val, {len(self.test)} test"
        if bare := sum(record.label == UNLABELLED for record in self.test.records):
            sizes += f", of which {bare} unlabelled"
        return f"Dataset({len(self.classes)} classes, {sizes}{', synthetic' if self.synthetic else ''})"

    def keep_classes(self, classes: Sequence[str]) -> Dataset:
        """Only these classes, numbered in the order given. Some may have no images."""
        old_label = {name: label for label, name in enumerate(self.classes)}
        new_label = {old_label[name]: label for label, name in enumerate(classes) if name in old_label}

        def keep(images: ImageSet) -> ImageSet:
            records = [r._replace(label=new_label[r.label]) for r in images.records if r.label in new_label]
            return replace(images, records=records, classes=list(classes))

        return replace(self, train=keep(self.train), val=keep(self.val), test=keep(self.test))
