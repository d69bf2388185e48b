"""ImageNet in Kaggle's layout. Its labelled validation images are the test split."""

import csv
from pathlib import Path

from subreg_lib.data.annotations import Box, read_xml_label
from subreg_lib.data.images import Dataset, Record, image_names

IMAGES, ANNOTATIONS = "ILSVRC/Data/CLS-LOC", "ILSVRC/Annotations/CLS-LOC"
# The 100 classes of Tian et al. (2020).
SUBSET_URL = "https://raw.githubusercontent.com/HobbitLong/CMC/7b227be0b10ef4e526c72af07664f5079ed9ee09/imagenet100.txt"
SUBSET_SHA256 = "79f3f1552ccc478ce24bd934b4573625db584ddc1f4643ae23c994a94cb11397"


def find(folder: Path) -> Path | None:
    root = folder.parent if folder.name == "ILSVRC" else folder
    return root if (root / IMAGES).is_dir() else None


def _solution(path: Path) -> dict[str, tuple[str, tuple[Box, ...]]]:
    """Each image's class and that class's boxes, from rows of `id,synset x0 y0 x1 y1 synset ...`."""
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


def _split(root: Path, split: str) -> list[tuple[str, str, tuple[Box, ...] | str]]:
    solution, found = _solution(root / f"LOC_{split}_solution.csv"), []
    for name in image_names(root / IMAGES / split):
        stem = name.rpartition(".")[0]
        folder, _, image_id = stem.rpartition("/")
        xml = f"{ANNOTATIONS}/{split}/{stem}.xml"
        synset, boxes = solution.get(image_id, (folder, xml))
        if not synset:
            if not (root / xml).exists():
                raise ValueError(f"{name} has no label: it is not in LOC_{split}_solution.csv, and {xml} is missing.")
            synset = read_xml_label(root / xml)
        found.append((f"{IMAGES}/{split}/{name}", synset, boxes))
    return found


def read(root: Path) -> Dataset:
    splits = [_split(root, "train"), _split(root, "val")]
    classes = sorted({synset for split in splits for _, synset, _ in split})
    label = {synset: index for index, synset in enumerate(classes)}
    train, test = ([Record(name, label[synset], boxes) for name, synset, boxes in split] for split in splits)
    return Dataset.from_records(root, classes, train, test)
