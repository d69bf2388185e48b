"""A folder for each class, under train/, val/ and test/ or on their own."""

from pathlib import Path

from subreg_lib.data.annotations import read_kaggle_boxes
from subreg_lib.data.images import Dataset, ImageSet, Record, image_names

SPLITS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}


def read(root: Path) -> Dataset:
    """Boxes come from Kaggle's ImageNet CSV files in `root`, or from an XML file beside the picture."""
    names = [name for name in image_names(root) if "/" in name]
    if not names:
        raise ValueError(f"{root} holds no data set: expected CUB's or ImageNet's layout, or a folder for each class.")
    tops = {name.partition("/")[0] for name in names}
    is_split = any(top.lower() in SPLITS for top in tops)
    if is_split and (strays := sorted(top for top in tops if top.lower() not in SPLITS)):
        raise ValueError(f"{root} has split folders, but {strays[0]!r} is none of {', '.join(SPLITS)}.")
    depth = int(is_split)
    if loose := next((name for name in names if name.count("/") <= depth), None):
        raise ValueError(f"{root / loose} is not in a class folder, so it has no label.")

    classes = sorted({name.split("/")[depth] for name in names})
    label = {name: index for index, name in enumerate(classes)}
    splits: dict[str, list[Record]] = {"train": [], "val": [], "test": []}
    listed = read_kaggle_boxes(root, "train") | read_kaggle_boxes(root, "val")
    for name in names:
        parts, stem = name.split("/"), name.rpartition(".")[0]
        _, boxes = listed.get(stem.rpartition("/")[2], (None, f"{stem}.xml"))
        record = Record(name, label[parts[depth]], boxes)
        splits[SPLITS[parts[0].lower()] if is_split else "train"].append(record)

    train, val, test = splits.values()
    if not test:  # as in ImageNet, val/ is then the test split
        val, test = [], val
    if not test:
        train, test = (list(part.records) for part in ImageSet(root, train, classes).carve())
    return Dataset.from_records(root, classes, train, test, val)
