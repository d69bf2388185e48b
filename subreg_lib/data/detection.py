"""Pascal VOC and COCO annotations: as the boxes of any data set, or as a data set of each picture's main object."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from subreg_lib.data.annotations import Annotation, check_units, folded, read_coco, read_xml
from subreg_lib.data.entries import Entry, assemble, without_copies
from subreg_lib.data.files import by_tail, file_names, tails
from subreg_lib.data.images import UNLABELLED, Dataset, ImageSet, Record
from subreg_lib.data.pictures import image_names
from subreg_lib.data.splits import by_list, split_in


def _annotations(source: Path) -> dict[str, Annotation]:
    if source.is_dir():
        return check_units(
            {name: read_xml(source / name) for name in file_names(source) if name.lower().endswith(".xml")}, source
        )
    if not source.exists():
        raise FileNotFoundError(f"There is no COCO JSON file or folder of XML files at {source}.")
    return check_units(read_coco(source), source)


def _match(pictures: Iterable[str], source: Path) -> dict[str, Annotation]:
    """Each annotation goes to the picture of its name; among several, to the one whose folders agree the furthest."""
    index = by_tail(pictures)
    folders = {folder for tail in index for folder in tail.split("/")[:-1]}
    found: dict[str, Annotation] = {}
    for name, annotation in _annotations(source).items():
        tail = next((tail for tail in tails(name) if tail in index), None)
        if tail is None:
            continue
        folder = folded(Path(name).parent.name)
        if folder in folders and folder not in folded(index[tail][0]).split("/"):
            continue  # dog/3.xml is not for cat/3.jpg, even if dog/3.jpg is gone
        if len(best := index[tail]) > 1 or best[0] in found:
            raise ValueError(
                f"Cannot tell whether {name} in {source} belongs to {' or '.join(best[:2])}: several files have that "
                "name. Give the annotations the pictures' folders."
            )
        found[best[0]] = annotation
    if not found:
        raise ValueError(f"No annotation in {source} has the name of one of the pictures.")
    return found


def with_boxes(data: Dataset, source: Path, found: dict[str, Annotation] | None = None) -> Dataset:
    """An image gets the boxes of its class. Annotations of one kind only, such as "bird", stand for every class."""
    records, classes = [*data.train.records, *data.val.records, *data.test.records], data.classes
    found = found or _match((record.name for record in records), source)
    kinds: dict[str, set[str]] = defaultdict(set)  # of the objects in each class's pictures
    for record in records:
        if record.name in found and record.label != UNLABELLED:
            kinds[classes[record.label]].update(folded(item.name) for item in found[record.name].items)
    every, known = set().union(*kinds.values()), set(map(folded, classes))
    by_class = bool(every & known)
    for name, own in kinds.items():
        if own and len(every) > 1 and known.isdisjoint(own) and (len(own) == 1 or not by_class):
            raise ValueError(
                f"The objects that {source} marks in pictures of {name!r} ({', '.join(sorted(own)[:3])}) are none of "
                "the classes, so it is unclear which boxes show an image's class. Name them after the classes."
            )

    def boxed(record: Record) -> Record:
        annotation = found.get(record.name, Annotation([], None))
        name = classes[record.label] if by_class and record.label != UNLABELLED else None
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
        (folder, path, split_in(name) or "val")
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
    entries, lists = [], [*root.glob("ImageSets/*.txt"), *root.glob("ImageSets/Main/*.txt")]
    for folder, source, part in _parts(root):
        names = [f"{folder}/{name}" for name in image_names(root / folder)]
        found = _match(names, source)
        for name, split in (by_list(names, lists) if part == "train" else dict.fromkeys(names, part)).items():
            annotation = found.get(name, Annotation([], None))
            label = annotation.main_class()
            entries.append(Entry(name, label, split, annotation.boxes(label), annotation.frame))
    return assemble(root, without_copies(root, entries))
