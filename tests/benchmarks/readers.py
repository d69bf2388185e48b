"""How each reader's time and memory grow with the number of pictures: `python -m tests.benchmarks.readers`."""

import io
import json
import time
import tracemalloc
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from PIL import Image

from subreg_lib.data import imagenet
from subreg_lib.data.catalog import load_dataset

COUNTS, PER_CLASS = (1_000, 10_000), 10
Image.new("L", (8, 8)).save(PNG := io.BytesIO(), "PNG")


def put(path, text=None):
    """Without text, a picture. All have one size and differ in their last bytes: the worst case for finding copies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode() if text else PNG.getvalue() + str(path)[-30:].encode())
    return path


def xml(label):
    box = "<xmin>1</xmin><ymin>1</ymin><xmax>5</xmax><ymax>5</ymax>"
    return f"<annotation><object><name>{label}</name><bndbox>{box}</bndbox></object></annotation>"


def class_folders(root, rows):
    for n, label, split in rows:
        put(root / split / label / f"{n}.png")
    return {"name": root}


def csv(root, rows):
    lines = [f"{put(root / f'{n}.png').name},{label},{split},1,1,5,5\n" for n, label, split in rows]
    return {"name": put(root / "list.csv", "path,label,usage,xmin,ymin,xmax,ymax\n" + "".join(lines))}


def voc(root, rows):
    for n, label, _ in rows:
        put(root / f"JPEGImages/{n}.png")
        put(root / f"Annotations/{n}.xml", xml(label))
    put(root / "ImageSets/Main/test.txt", "".join(f"{n}\n" for n, _, split in rows if split == "val"))
    return {"name": root}


def coco(root, rows):
    for part in ("train", "val"):
        own = [(n, label) for n, label, split in rows if split == part]
        content = {
            "images": [{"id": n, "file_name": put(root / part / f"{n}.png").name} for n, _ in own],
            "categories": [{"id": label, "name": label} for label in {label for _, label in own}],
            "annotations": [{"image_id": n, "category_id": label, "bbox": [1, 1, 4, 4]} for n, label in own],
        }
        put(root / f"annotations/instances_{part}.json", json.dumps(content))
    return {"name": root}


def cub(root, rows):
    tables = {
        "classes": {label: label for _, label, _ in rows},
        "images": {n: put(root / f"images/{n}.png").name for n, _, _ in rows},
        "image_class_labels": {n: label for n, label, _ in rows},
        "bounding_boxes": {n: "1 1 4 4" for n, _, _ in rows},
        "train_test_split": {n: int(split == "train") for n, _, split in rows},
    }
    for name, table in tables.items():
        put(root / f"{name}.txt", "".join(f"{key} {value}\n" for key, value in table.items()))
    return {"name": root}


def kaggle_imagenet(root, rows):
    class_folders(root / imagenet.IMAGES, rows)
    lines = [f"{n},{label} 1 1 5 5\n" for n, label, split in rows if split == "val"]
    put(root / "LOC_val_solution.csv", "ImageId,PredictionString\n" + "".join(lines))
    return {"name": root}


def boxes_with_repeated_names(root, rows):
    """0.png to 9.png in every class."""
    for n, label, _ in rows:
        put(root / "pictures" / label / f"{n % PER_CLASS}.png")
        put(root / "boxes" / label / f"{n % PER_CLASS}.xml", xml(label))
    return {"name": root / "pictures", "boxes": root / "boxes"}


def measure(layout, count):
    """The process's own time, which other work on the machine hardly changes, and the peak of Python's memory."""
    rows = [(n, f"c{n // PER_CLASS}", "train" if n % 5 else "val") for n in range(count)]
    with TemporaryDirectory() as folder:
        arguments, seconds = layout(Path(folder), rows), []
        for _ in range(3):
            start = time.process_time()
            data = load_dataset(**arguments)
            seconds.append(time.process_time() - start)
        assert len(data.train) + len(data.val) + len(data.test) == count
        tracemalloc.start()
        load_dataset(**arguments)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return {f"seconds at {count}": min(seconds), f"MB at {count}": peak / 1e6}


def main():
    layouts = (class_folders, csv, voc, coco, cub, kaggle_imagenet, boxes_with_repeated_names)
    table = {layout.__name__: measure(layout, COUNTS[0]) | measure(layout, COUNTS[1]) for layout in layouts}
    print(pd.DataFrame(table).T.sort_index(axis=1).to_markdown(floatfmt=".3g"))


if __name__ == "__main__":
    main()
