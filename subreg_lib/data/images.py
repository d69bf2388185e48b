"""Pictures as a viewer shows them, and labelled sets of them."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from pathlib import Path
from typing import NamedTuple, overload
from zlib import crc32

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from subreg_lib.checks import check_range
from subreg_lib.data.annotations import Box, read_xml_boxes
from subreg_lib.progress import progress
from subreg_lib.storage import digest, home, write_json

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff")
VAL_SHARE, VAL_PER_CLASS = 0.1, 50


def as_viewed(picture: Image.Image) -> Image.Image:
    """Upright 8-bit RGB, with transparency over white."""
    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I;16"):  # Pillow would clip these at 255
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def read_image(path: str | os.PathLike[str]) -> Image.Image:
    try:
        with Image.open(Path(path).expanduser()) as picture:
            return as_viewed(picture)
    except FileNotFoundError:
        raise FileNotFoundError(f"There is no image at {path}.") from None
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"Cannot read the image {path}: {error}") from None


def image_names(folder: Path) -> list[str]:
    """The pictures at any depth below a folder, as relative paths, without hidden files and folders."""
    names = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        prefix = "".join(f"{part}/" for part in Path(parent).relative_to(folder).parts)
        names += [prefix + name for name in files if name.lower().endswith(SUFFIXES) and not name.startswith(".")]
    return sorted(names)


class Record(NamedTuple):
    name: str  # the file, relative to the set's root
    label: int
    boxes: tuple[Box, ...] | str = ()  # or the XML file that may hold them, relative to the root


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
    def __getitem__(self, index: slice) -> "ImageSet": ...
    def __getitem__(self, index: int | slice) -> "Sample | ImageSet":
        if isinstance(index, slice):
            return replace(self, records=self.records[index])
        name, label, boxes = self.records[index]
        picture = read_image(self.root / name)
        if isinstance(boxes, str):
            boxes = read_xml_boxes(self.root / boxes, self.classes[label], picture.size)
        return Sample(picture, label, torch.tensor(boxes, dtype=torch.float32).reshape(-1, 4))

    def _by_class(self) -> list[list[Record]]:
        """Each class's records, shuffled in a way that depends on nothing but their names."""
        groups = defaultdict(list)
        for record in sorted(self.records, key=lambda record: crc32(os.fsencode(record.name))):
            groups[record.label].append(record)
        return list(groups.values())

    def spread(self, limit: int | None) -> "ImageSet":
        """At most `limit` images, taken from each class in turn. A larger limit adds to a smaller one."""
        check_range("limit", limit, 1)
        if limit is None:
            return self
        turns = chain.from_iterable(zip_longest(*self._by_class()))
        return replace(self, records=[record for record in turns if record is not None][:limit])

    def carve(self) -> tuple["ImageSet", "ImageSet"]:
        """Split off a tenth of each class (at most 50 images, and never its only one): the rest, then that part."""
        held: set[str] = set()
        for group in self._by_class():
            count = min(max(1, round(VAL_SHARE * len(group))), VAL_PER_CLASS, len(group) - 1)
            held.update(record.name for record in group[:count])
        rest = [record for record in self.records if record.name not in held]
        return replace(self, records=rest), replace(self, records=[r for r in self.records if r.name in held])

    def fingerprint(self) -> str:
        """Changes with the classes, labels and boxes, and with any file's name, size or modification time."""

        def stamp(name: object) -> tuple[int, int] | None:
            if not isinstance(name, str) or not os.path.exists(path := os.path.join(self.root, name)):
                return None
            status = os.stat(path)
            return status.st_size, status.st_mtime_ns

        return digest(list(self.classes), [(*r, stamp(r.name), stamp(r.boxes)) for r in self.records])

    def check_readable(self) -> None:
        """Decode every picture, once for these files, so that a bad one is named now and not hours into a run."""
        checked = home() / "cache" / "readable" / self.fingerprint()
        if checked.exists():
            return
        with ThreadPoolExecutor() as pool:
            starts = range(0, len(self), 256)
            for start in progress(starts, "checking images", len(starts)):
                list(pool.map(lambda r: read_image(self.root / r.name).size, self.records[start : start + 256]))
        write_json(checked, len(self))


@dataclass(frozen=True, repr=False)
class Dataset:
    train: ImageSet
    val: ImageSet
    test: ImageSet
    synthetic: bool = False  # drawn by subreg, so pictures of it may be published

    @classmethod
    def from_records(
        cls,
        root: Path,
        classes: Sequence[str],
        train: list[Record],
        test: list[Record],
        val: list[Record] | None = None,
    ) -> "Dataset":
        """Without `val`, it is carved from the training images."""
        train_set = ImageSet(root, train, classes)
        train_set, val_set = (train_set, ImageSet(root, val, classes)) if val else train_set.carve()
        return cls(train_set, val_set, ImageSet(root, test, classes))

    @property
    def classes(self) -> list[str]:
        return list(self.train.classes)

    def __repr__(self) -> str:
        sizes = f"{len(self.train)} train, {len(self.val)} val, {len(self.test)} test"
        return f"Dataset({len(self.classes)} classes, {sizes}{', synthetic' if self.synthetic else ''})"

    def keep_classes(self, classes: Sequence[str]) -> "Dataset":
        """Only these classes, numbered in the order given."""
        new_label = {self.classes.index(name): label for label, name in enumerate(classes)}

        def keep(images: ImageSet) -> ImageSet:
            records = [r._replace(label=new_label[r.label]) for r in images.records if r.label in new_label]
            return ImageSet(images.root, records, list(classes))

        return replace(self, train=keep(self.train), val=keep(self.val), test=keep(self.test))
