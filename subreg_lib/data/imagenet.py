"""ImageNet in Kaggle's layout. Its labelled validation images are the test split."""

from os.path import splitext
from pathlib import Path

from subreg_lib.data.annotations import Box, read_kaggle_boxes, read_xml
from subreg_lib.data.images import Dataset, Record
from subreg_lib.data.pictures import image_names

IMAGES, ANNOTATIONS = "ILSVRC/Data/CLS-LOC", "ILSVRC/Annotations/CLS-LOC"
# The 100 classes of Tian et al. (2020).
SUBSET_URL = "https://raw.githubusercontent.com/HobbitLong/CMC/7b227be0b10ef4e526c72af07664f5079ed9ee09/imagenet100.txt"
SUBSET_SHA256 = "79f3f1552ccc478ce24bd934b4573625db584ddc1f4643ae23c994a94cb11397"


def find(folder: Path) -> Path | None:
    root = folder.parent if folder.name == "ILSVRC" else folder
    return root if (root / IMAGES).is_dir() else None


def _split(root: Path, split: str) -> list[tuple[str, str, tuple[Box, ...] | str]]:
    solution, found = read_kaggle_boxes(root, split), []
    for name in image_names(root / IMAGES / split):
        stem = splitext(name)[0]
        folder, _, image_id = stem.rpartition("/")
        xml = f"{ANNOTATIONS}/{split}/{stem}.xml"
        synset, boxes = solution.get(image_id, (folder, xml))
        if not synset:
            if not (root / xml).exists():
                raise ValueError(f"{name} has no label: it is not in LOC_{split}_solution.csv, and {xml} is missing.")
            synset = read_xml(root / xml).main_class() or ""
            if not synset:
                raise ValueError(f"The annotation {root / xml} names no object.")
        found.append((f"{IMAGES}/{split}/{name}", synset, boxes))
    return found


def read(root: Path) -> Dataset:
    splits = [_split(root, "train"), _split(root, "val")]
    classes = sorted({synset for split in splits for _, synset, _ in split})
    label = {synset: index for index, synset in enumerate(classes)}
    train, test = ([Record(name, label[synset], boxes) for name, synset, boxes in split] for split in splits)
    return Dataset.from_records(root, classes, train, test)
