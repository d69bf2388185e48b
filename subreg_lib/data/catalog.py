"""Data sets by name, folder or CSV file."""

import hashlib
import os
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock
lazy from torchvision.datasets.utils import download_and_extract_archive, download_url

from subreg_lib.checks import check_choice, check_range
from subreg_lib.data import cub, demo, detection, folders, imagenet, listing
from subreg_lib.data.images import UNLABELLED, Dataset
from subreg_lib.data.text import read_text
from subreg_lib.storage import home

NAMES = ("demo", "smoke", "cub20", "cub200", "imagenet100", "imagenet1k")


def load_dataset(
    name: str | os.PathLike[str],
    root: str | os.PathLike[str] | None = None,
    *,
    classes: int | Sequence[str] | None = None,
    boxes: str | os.PathLike[str] | None = None,
    labels: bool = True,
) -> Dataset:
    """A data set by name (with `root`, your copy of it), by folder, or by CSV file (with `root`, its pictures' folder).

    `classes` keeps the first n, or those named. `boxes` is a COCO JSON file or a folder of Pascal VOC XML files.
    With `labels=False`, every picture is an unlabelled test image.
    """
    if not isinstance(classes, int | None):
        classes = [unicodedata.normalize("NFC", str(label)) for label in classes]
    if not isinstance(name, str) or name not in NAMES:
        if isinstance(name, str) and Path(name).name == name and not (Path(name).suffix or Path(name).exists()):
            check_choice("data set or folder", name, NAMES)
        path = _absolute(name)
        if path.is_file() or path.suffix.lower() in listing.SUFFIXES:
            data = listing.read(path, _absolute(root) if root else path.parent)
        elif root is not None:
            raise ValueError(f"{name} is a folder already, so root={str(root)!r} has no meaning. Give one of them.")
        else:
            data = _read(path, labels, classes if isinstance(classes, list) else ())
    elif name in demo.SIZES:
        if root is not None:
            raise ValueError(f"The {name} set is drawn by subreg and takes no folder. Choose a profile for your data.")
        data = replace(cub.read(demo.draw_dataset(name)), synthetic=True, natural=True)
    elif name.startswith("cub"):
        folder = _absolute(root or _download_cub())
        data = replace(_subset(_read(folder), int(name.removeprefix("cub"))), natural=bool(cub.find(folder)))
    elif root is None:
        raise ValueError(
            f"ImageNet cannot be downloaded: give your copy, as in load_dataset({name!r}, folder) or DATA=."
        )
    else:
        data = _read(Path(root), published=True)
        data = replace(data, natural=all(re.fullmatch(r"n\d{8}", label) for label in data.classes))
        if name == "imagenet100":
            data = _subset(data, sorted(set(_imagenet100(Path(root).expanduser())) & set(data.classes)))
    if boxes is not None:
        data = detection.with_boxes(data, _absolute(boxes))
    if classes is not None:
        data = _subset(data, classes)
    return data if labels else _without_labels(data)


def _absolute(path: str | os.PathLike[str]) -> Path:
    return Path(path).expanduser().resolve()


def _read(folder: Path, labels: bool = True, classes: Sequence[str] = (), published: bool = False) -> Dataset:
    folder = _absolute(folder)
    if not folder.is_dir():
        raise FileNotFoundError(f"There is no data folder at {folder}.")
    for layout in (cub, imagenet, detection):
        if root := layout.find(folder):
            return layout.read(root)
    return folders.read(folder, labels, classes, published)


def _without_labels(data: Dataset) -> Dataset:
    records = [r._replace(label=UNLABELLED) for split in (data.train, data.val, data.test) for r in split.records]
    return replace(Dataset.from_records(data.test.root, [], [], records), synthetic=data.synthetic)


def _subset(data: Dataset, classes: int | Sequence[str]) -> Dataset:
    if isinstance(classes, int):
        check_range("The number of classes taken from this folder", classes, 1, len(data.classes))
        classes = data.classes[:classes]
    if not classes or len(set(classes)) < len(classes):
        raise ValueError("The class subset is empty or names a class twice.")
    for name in classes:
        check_choice("class", name, data.classes)
    return data.keep_classes(classes)


def _download_cub() -> Path:
    downloads = home() / "downloads"
    downloads.mkdir(parents=True, exist_ok=True)
    with FileLock(downloads / "cub.lock"):
        if not (downloads / cub.FOLDER).exists():
            with TemporaryDirectory(dir=downloads) as scratch:  # a half-unpacked copy must not look whole
                try:
                    download_and_extract_archive(cub.URL, downloads, scratch, md5=cub.MD5)
                except (OSError, RuntimeError) as error:
                    raise OSError(f"Cannot get CUB from {cub.URL} with MD5 {cub.MD5}: {error}") from None
                (Path(scratch) / cub.FOLDER).rename(downloads / cub.FOLDER)
    return downloads / cub.FOLDER


def _imagenet100(root: Path) -> list[str]:
    """The class list in the data folder, or else the published one."""
    path = root / "imagenet100.txt"
    if not path.exists():
        path = home() / "downloads" / path.name
        try:
            download_url(imagenet.SUBSET_URL, path.parent, path.name)
        except OSError as error:
            raise OSError(f"Cannot get {imagenet.SUBSET_URL} ({error}). Put that file in {root}.") from None
        if hashlib.sha256(path.read_bytes()).hexdigest() != imagenet.SUBSET_SHA256:
            path.unlink()
            raise OSError(f"The class list from {imagenet.SUBSET_URL} has the wrong checksum.")
    return read_text(path).split()
