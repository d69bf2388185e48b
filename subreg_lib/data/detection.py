"""Pascal VOC and COCO annotations: as the boxes of any data set, or as a data set of each picture's main object."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from subreg_lib.data.annotations import Annotation, folded, read_coco, read_xml
from subreg_lib.data.entries import Entry, assemble
from subreg_lib.data.images import UNLABELLED, Dataset, ImageSet, Record
from subreg_lib.data.pictures import image_names


def _annotations(source: Path) -> dict[str, Annotation]:
    if source.is_dir():
        return {name: read_xml(source / name) for name in image_names(source, (".xml",))}
    if not source.exists():
        raise FileNotFoundError(f"There is no COCO JSON file or folder of XML files at {source}.")
    return read_coco(source)


def _agreement(a: list[str], b: list[str]) -> int:
    return sum(takewhile(bool, map(str.__eq__, a, b, strict=False)))


def _match(pictures: Iterable[str], source: Path) -> dict[str, Annotation]:
    """Each annotation goes to the picture of its name; among several, to the one whose folders agree the furthest."""

    def steps(name: str) -> list[str]:
        return folded(name).rpartition(".")[0].split("/")[::-1]

    by_stem = defaultdict(list)
    found: dict[str, Annotation] = {}
    for picture in pictures:
        by_stem[steps(picture)[0]].append(picture)
    for name, annotation in _annotations(source).items():
        depth = {picture: _agreement(steps(picture), steps(name)) for picture in by_stem[steps(name)[0]]}
        best = [picture for picture in depth if depth[picture] == max(depth.values())]
        if len(best) > 1 or (best and best[0] in found):
            raise ValueError(
                f"Cannot tell whether {name} in {source} belongs to {' or '.join(best[:2])}: several files have that "
                "name. Give the annotations the pictures' folders."
            )
        found |= dict.fromkeys(best, annotation)
    if not found:
        raise ValueError(f"No annotation in {source} has the name of one of the pictures.")
    return found


def with_boxes(data: Dataset, source: Path) -> Dataset:
    """An image gets the boxes of its class. Annotations of one kind only, such as "bird", stand for every class."""
    splits = {name: getattr(data, name) for name in ("train", "val", "test")}
    found = _match((record.name for split in splits.values() for record in split.records), source)
    kinds = {folded(item.name) for annotation in found.values() for item in annotation.items}
    by_class = bool(kinds & set(map(folded, data.classes)))
    if data.classes and not by_class and len(kinds) > 1:
        raise ValueError(
            f"The objects in {source} ({', '.join(sorted(kinds)[:3])}, ...) are none of the classes "
            f"({', '.join(data.classes[:3])}, ...), so it is unclear which boxes show an image's class."
        )

    def boxed(record: Record) -> Record:
        annotation = found.get(record.name, Annotation([], None))
        name = data.classes[record.label] if by_class and record.label != UNLABELLED else None
        return record._replace(boxes=annotation.boxes(name), frame=annotation.frame)

    def rebuilt(split: ImageSet) -> ImageSet:
        return replace(split, records=[boxed(record) for record in split.records])

    return replace(data, train=rebuilt(data.train), val=rebuilt(data.val), test=rebuilt(data.test))


def _parts(root: Path) -> list[tuple[str, Path, str]]:
    """The picture folders that have annotations, each with those and its split."""
    if (root / "JPEGImages").is_dir() and (root / "Annotations").is_dir():
        return [("JPEGImages", root / "Annotations", "train")]
    files = {path.stem.removeprefix("instances_"): path for path in sorted(root.glob("annotations/instances_*.json"))}
    return [
        (folder, path, "train" if name.startswith("train") else "val")
        for name, path in files.items()
        for folder in (name, f"images/{name}")
        if (root / folder).is_dir()
    ]


def find(folder: Path) -> Path | None:
    roots = [root for root in (folder, *folder.glob("VOC*"), *folder.glob("VOCdevkit/VOC*")) if _parts(root)]
    if len(roots) > 1:
        raise ValueError(f"{folder} holds several data sets. Give one of: {', '.join(sorted(map(str, roots)))}.")
    return roots[0] if roots else None


def read(root: Path) -> Dataset:
    held_out = root / "ImageSets/Main/val.txt"  # VOC's own split
    val = set(held_out.read_text(encoding="utf-8-sig").split()) if held_out.exists() else set()
    entries = []
    for folder, source, split in _parts(root):
        names = [f"{folder}/{name}" for name in image_names(root / folder)]
        found = _match(names, source)
        for name in names:
            annotation = found.get(name, Annotation([], None))
            label, part = annotation.main_class(), "val" if Path(name).stem in val else split
            entries.append(Entry(name, label, part, annotation.boxes(label), annotation.frame))
    return assemble(root, entries)
