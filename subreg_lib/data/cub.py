"""CUB-200-2011 (Wah et al., 2011) in its official layout."""

from pathlib import Path

from subreg_lib.data.annotations import as_box
from subreg_lib.data.files import finder
from subreg_lib.data.images import Dataset, Record
from subreg_lib.data.text import read_text

URL = "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz"
MD5 = "97eceeb196236b17998738112f37df78"
FOLDER = "CUB_200_2011"


def find(folder: Path) -> Path | None:
    return next((root for root in (folder, folder / FOLDER) if (root / "image_class_labels.txt").exists()), None)


def _index(path: Path) -> dict[str, str]:
    """Each index file has an id and a value on a line."""
    if not path.exists():
        raise FileNotFoundError(f"{path.parent} is in CUB's layout but lacks {path.name}.")
    lines = (line.split(maxsplit=1) for line in read_text(path).splitlines())
    return {words[0]: "".join(words[1:]).strip() for words in lines if words}


def read(root: Path) -> Dataset:
    classes, names, labels, boxes, in_train = (
        _index(root / f"{name}.txt")
        for name in ("classes", "images", "image_class_labels", "bounding_boxes", "train_test_split")
    )
    position = {key: label for label, key in enumerate(classes)}
    splits: dict[str, list[Record]] = {"1": [], "0": []}
    on_disk = finder(root)
    for key, name in names.items():
        path = f"images/{name}" if name.isascii() else on_disk(f"images/{name}")
        try:
            splits[in_train[key]].append(Record(path, position[labels[key]], (as_box(boxes[key].split(), True),)))
        except KeyError, ValueError:
            raise ValueError(f"The index files in {root} lack a valid class, box or split for image {key}.") from None
    return Dataset.from_records(root, list(classes.values()), splits["1"], splits["0"])
