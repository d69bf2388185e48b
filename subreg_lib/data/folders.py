"""A folder for each class, under train/, val/ and test/ or on their own; or pictures with no classes."""

from pathlib import Path

from subreg_lib.data.annotations import read_kaggle_boxes
from subreg_lib.data.entries import SPLITS, Entry, assemble
from subreg_lib.data.images import Dataset
from subreg_lib.data.pictures import image_names


def read(root: Path, labels: bool = True) -> Dataset:
    """Boxes come from Kaggle's ImageNet CSV files in `root`, or from an XML file beside the picture."""
    names = image_names(root)
    if not names:
        raise ValueError(f"{root} holds no data set: there is no picture in it or in its folders.")
    listed = read_kaggle_boxes(root, "train") | read_kaggle_boxes(root, "val")

    def entry(name: str, label: str | None = None, split: str = "train") -> Entry:
        stem = name.rpartition(".")[0]
        return Entry(name, label, split, listed.get(stem.rpartition("/")[2], (None, f"{stem}.xml"))[1])

    filed = [name.split("/") for name in names if "/" in name]
    if not labels or not filed:
        return assemble(root, [entry(name) for name in names])
    tops = {parts[0] for parts in filed}
    if not any(top.lower() in SPLITS for top in tops):
        return assemble(root, [entry("/".join(parts), parts[0]) for parts in filed])
    if strays := sorted(top for top in tops if top.lower() not in SPLITS):
        raise ValueError(f"{root} has split folders, but {strays[0]!r} is none of {', '.join(SPLITS)}.")
    if loose := next((parts for parts in filed if len(parts) == 2), None):
        raise ValueError(
            f"{root.joinpath(*loose)} is not in a class folder, so it has no label. Move it, or pass labels=False."
        )
    return assemble(root, [entry("/".join(parts), parts[1], SPLITS[parts[0].lower()]) for parts in filed])
