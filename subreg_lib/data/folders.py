"""A folder for each class, with or without folders for the splits; or pictures with no classes."""

import re
import unicodedata
from collections.abc import Collection
from pathlib import Path
from posixpath import basename, dirname, splitext

from subreg_lib.data.annotations import read_kaggle_boxes, read_xml
from subreg_lib.data.detection import with_boxes
from subreg_lib.data.entries import Entry, assemble, without_copies
from subreg_lib.data.files import file_names
from subreg_lib.data.images import Dataset
from subreg_lib.data.pictures import image_names
from subreg_lib.data.splits import NOUNS, by_folder, by_list


def _filed(root: Path, names: list[str], files: list[str], named: Collection[str]) -> tuple[list[Entry], list[str]]:
    """The pictures with their classes and splits, and the classes in the order of torchvision's ImageFolder."""
    filed = [name for name in names if "/" in name]
    folders = by_folder(filed, named)
    paths = [others for _, others in folders.values()]
    depth = 0  # of the classes, below any folders that wrap everything
    while len({tuple(path[: depth + 1]) for path in paths}) == 1 and any(path[depth + 1 :] for path in paths):
        depth += 1
    labels = {folder: others[depth] for folder, (_, others) in folders.items() if others[depth:]}
    classes = {label: unicodedata.normalize("NFC", label) for label in sorted(set(labels.values()))}
    loose = [name for name in filed if dirname(name) not in labels]
    if len(names) > 2 * len(filed):  # a few pictures beside the class folders are previews, but not most of them
        loose = [name for name in names if "/" not in name]
    if loose or all(re.fullmatch(rf"(?i){NOUNS}|k?(fold|split)[-_ ]?\d+", label) for label in classes):
        raise ValueError(
            f"{root / (loose or filed)[0]} is not in a class folder, so it has no label. Move it, or pass labels=False."
        )
    for folder, (split, others) in folders.items():
        if split and others[depth + 1 :] and folder.split("/")[: depth + 1] == others[: depth + 1]:
            raise ValueError(
                f"Cannot tell whether {others[depth]!r} or {others[depth + 1]!r} is the class in {root / folder}."
            )
    splits = {name: folders[dirname(name)][0] or "train" for name in filed}
    if not any(split for split, _ in folders.values()):
        stems = {splitext(name)[0] for name in names}  # test.txt beside test.jpg is about that picture
        lists = [root / name for name in files if name.endswith((".txt", ".csv")) and splitext(name)[0] not in stems]
        splits = by_list(filed, lists)
    entries = [Entry(name, classes[labels[dirname(name)]], split) for name, split in splits.items()]
    return entries, list(dict.fromkeys(classes.values()))


def read(root: Path, labels: bool = True, named: Collection[str] = (), published: bool = False) -> Dataset:
    """Folders in `named` are classes, whatever they are called. A `published` split is kept even if it has copies."""
    files = file_names(root)
    if not (names := image_names(root, files)):
        raise ValueError(f"{root} holds no data set: there is no picture in it or in its folders.")
    labelled = labels and any("/" in name for name in names)
    entries, classes = _filed(root, names, files, named) if labelled else ([Entry(name) for name in names], [])
    listed = read_kaggle_boxes(root, "train") | read_kaggle_boxes(root, "val")
    xml = {splitext(name)[0]: name for name in files if name.lower().endswith(".xml")}
    beside = {entry: xml[stem] for entry in entries if (stem := splitext(entry.name)[0]) in xml}

    def boxed(entry: Entry) -> Entry:
        stem = splitext(entry.name)[0]
        return entry._replace(boxes=listed.get(basename(stem), (None, xml.get(stem, f"{stem}.xml")))[1])

    data = assemble(root, list(map(boxed, entries if published else without_copies(root, entries))), classes)
    # XML files are read with their pictures, unless a sample of them fails to name its class.
    sample = {entry.label: name for entry, name in beside.items()}
    if all(read_xml(root / name).boxes(label) for label, name in sample.items() if label):
        return data
    return with_boxes(data, root, {entry.name: read_xml(root / name) for entry, name in beside.items()})
