"""A user's test pictures are never trained on, and their classes keep their meaning."""

import shutil
import unicodedata
from zlib import crc32

import numpy as np
import pytest
from PIL import Image
from torchvision.datasets import ImageFolder

import subreg_lib as sr
from tests.test_data import write, xml
from tests.test_own_data import coco


def fill(root, *folders, count=3):
    """Each picture is different."""
    for folder in folders:
        (root / folder).mkdir(parents=True, exist_ok=True)
        for n in range(count):
            pixels = np.random.default_rng(crc32(f"{folder}{n}".encode())).integers(256, size=(8, 8), dtype=np.uint8)
            Image.fromarray(pixels).save(root / folder / f"{n}.png")
    return root


def names(*splits):
    return sorted(record.name for split in splits for record in split.records)


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("seg_train/{}", "seg_test/{}"),
        ("seg_train/seg_train/{}", "seg_test/seg_test/{}"),
        ("train2017/{}", "val2017/{}"),
        ("Training Set/{}", "Testing Set/{}"),
        ("trainset/{}", "TestData/{}"),
        ("train_augmented/{}", "holdout/{}"),
        ("xray/train/{}", "xray/test/{}"),
        ("train/images/{}", "test/images/{}"),
        ("{}/train", "{}/test"),
    ],
)
def test_split_folders_are_known_by_any_usual_name_at_any_depth(tmp_path, train, test):
    data = sr.load_dataset(fill(tmp_path, *(path.format(name) for path in (train, test) for name in ("cat", "dog"))))
    assert data.classes == ["cat", "dog"]
    assert names(data.test) == [f"{test.format(name)}/{n}.png" for name in data.classes for n in range(3)]
    assert all(data.classes[record.label] in record.name for record in [*data.train.records, *data.test.records])


@pytest.mark.parametrize(
    "classes",
    ["bus car train", "invalid valid", "control test", "bullet_train test_tube", "0 1 10 2", "private public"],
)
@pytest.mark.parametrize("splits", [[""], ["train/", "test/"]])
def test_classes_are_numbered_as_imagefolder_does_whatever_they_are_called(tmp_path, classes, splits):
    data = sr.load_dataset(fill(tmp_path, *(split + name for split in splits for name in classes.split())))
    assert data.classes == classes.split() == ImageFolder(tmp_path / splits[0]).classes
    assert len(names(data.train, data.val, data.test)) == 3 * len(splits) * len(data.classes)


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ("cat dog test", "'test' is a split or a class"),
        ("train/cat test/cat extra/cat", "'extra' beside it"),
        ("seg_train/cat seg_test/cat seg_pred", "'seg_pred' beside it"),
        ("a/train/cat a/test/cat b/train/cat b/test/cat", "is the class in"),
        ("train test", "not in a class folder"),
        ("train/cat train/dog test", "not in a class folder"),
        ("train/images valid/images", "not in a class folder"),
        ("fold0/cat fold1/cat", "not in a class folder"),
    ],
)
def test_folders_with_two_readings_are_refused(tmp_path, folders, message):
    with pytest.raises(ValueError, match=message):
        sr.load_dataset(fill(tmp_path, *folders.split()))


def test_a_folder_named_in_classes_is_a_class(tmp_path):
    classes = ["test", "train", "val"]
    assert sr.load_dataset(fill(tmp_path, *classes), classes=classes).classes == classes


def test_a_folder_of_thumbnails_is_not_the_data_set(tmp_path):
    fill(fill(tmp_path, "."), "thumbnails", count=1)
    with pytest.raises(ValueError, match=r"0\.png is not in a class folder"):
        sr.load_dataset(tmp_path)


def table(root, header, cells, name="list.csv"):
    fill(root, "p", count=len(cells))
    return sr.load_dataset(
        write(root / name, "\n".join([f"path,{header}", *(f"p/{n}.png,{row}" for n, row in enumerate(cells))]))
    )


@pytest.mark.parametrize(
    ("header", "train", "test"),
    [
        ("partition", "train", "test"),
        ("Usage", "Training", "PrivateTest"),
        ("Gruppe", "seg_train", "seg_test"),
        ("phase", "TRAIN", "dev"),
        ("is_train", "1", "0"),
        ("isTest", "False", "True"),
        ("is_valid", "", "1.0"),
        ("is_train,is_val,is_test", "1,0,0", "0,0,1"),
        ("fold,role", "0,train", "1,holdout"),
        ("quality,set", "valid,train", "valid,test"),
    ],
)
def test_a_split_column_is_told_by_its_values(tmp_path, header, train, test):
    data = table(tmp_path, f"label,{header}", [f"ant,{train}"] * 3 + [f"ant,{test}"] * 3)
    assert names(data.test) == ["p/3.png", "p/4.png", "p/5.png"]


@pytest.mark.parametrize(
    ("header", "cells", "message"),
    [
        ("kfold", "0 1 2", "'0' in the column 'kfold'"),
        ("partition", "0 1 2", "'0' in the column 'partition'"),
        ("group", "train test spare", "'spare' in the column 'group'"),
        ("group", "train test ", "'' in the column 'group'"),
        ("used_in_final_test", "0 1", "column 'used_in_final_test'"),
        ("split,is_test", "train,1 test,1", "Line 2 .* disagree"),
    ],
)
def test_an_unclear_split_column_is_refused(tmp_path, header, cells, message):
    with pytest.raises(ValueError, match=message):
        table(tmp_path, f"label,{header}", [f"ant,{cell}" for cell in cells.split(" ")])


def test_a_csv_without_a_split_column_goes_by_its_name_or_its_pictures_folders(tmp_path):
    assert len(table(tmp_path, "label", ["ant"] * 4, "test_labels.csv").test) == 4
    fill(tmp_path, "train", "test")
    rows = "".join(f"{folder}/{n}.png,ant\n" for folder in ("train", "test") for n in range(3))
    data = sr.load_dataset(write(tmp_path / "all.csv", f"path,label\n{rows}"))
    assert names(data.test) == ["test/0.png", "test/1.png", "test/2.png"]


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        ("10.0 2.0 0.0", "0 2 10"),
        ("1.000e+01 2 2.00", "2 10"),
        ("-1 -2 10 +2", "-2 -1 2 10"),
        ("010 002 1", "1 002 010"),
        ("10.5 2.5", "2.5 10.5"),
        ('"10,0" "2,0"', "2 10"),
    ],
)
def test_numeric_labels_are_in_numeric_order_however_they_are_written(tmp_path, cells, classes):
    assert table(tmp_path, "label", cells.split()).classes == classes.split()


@pytest.mark.parametrize(
    ("cells", "message"),
    [("0 1 NA", "missing"), ("0.0 nan", "missing"), ("7 07", "one class"), ("1.1 1.10", "one class")],
)
def test_unclear_numeric_labels_are_refused(tmp_path, cells, message):
    with pytest.raises(ValueError, match=message):
        table(tmp_path, "label", cells.split())


@pytest.mark.parametrize(
    ("lists", "trained", "tested"),
    [
        ({"test": "3\n4"}, "012", "34"),
        ({"trainval": "0\n1\n2", "test": "3\n4"}, "012", "34"),
        ({"trainval": "0\n1\n2"}, "012", "34"),
        ({"trainval": "0\n1\n2", "train": "0\n1", "val": "2"}, "01", "2"),
        ({"train": "0\n1\n2\n3", "test": "/old/JPEGImages/3.png\r\n4.png 1\r\n"}, "012", "34"),
        ({"val": "4", "cat_test": "0 -1\n1  1", "._test": "\0"}, "0123", "4"),
    ],
)
def test_vocs_lists_keep_test_pictures_out_of_training(tmp_path, lists, trained, tested):
    fill(tmp_path, "JPEGImages", count=5)
    for n in range(5):
        write(tmp_path / f"Annotations/{n}.xml", xml("cat", (1, 1, 5, 5)))
    for name, content in lists.items():
        write(tmp_path / f"ImageSets/Main/{name}.txt", content)
    data = sr.load_dataset(tmp_path)
    assert names(data.train, data.val) == [f"JPEGImages/{n}.png" for n in trained]
    assert names(data.test) == [f"JPEGImages/{n}.png" for n in tested]


def test_class_folders_follow_a_list_of_test_pictures(tmp_path):
    write(fill(tmp_path, "images/pie", "images/soup") / "meta/test.txt", "pie/0\npie/1\nsoup/2\n")
    assert names(sr.load_dataset(tmp_path).test) == ["images/pie/0.png", "images/pie/1.png", "images/soup/2.png"]


def test_cocos_test_part_is_the_test_split(tmp_path):
    parts = ("my_train", "val2017", "test-dev2017")
    for part in parts:
        items = [(n, "ant", [1, 1, 4, 4], 0) for n in range(2)]
        coco(fill(tmp_path, part, count=2) / f"annotations/instances_{part}.json", items, ["0.png", "1.png"])
    data = sr.load_dataset(tmp_path)
    assert [names(split) for split in (data.train, data.val, data.test)] == [
        [f"{p}/0.png", f"{p}/1.png"] for p in parts
    ]


@pytest.mark.parametrize("copy", ["train/cat/copy.png", "train/dog/0.png", "val/cat/7.png"])
def test_a_copy_of_a_test_picture_is_only_tested_on(tmp_path, copy):
    fill(tmp_path, "train/cat", "train/dog", "val/cat", "test/cat")
    shutil.copy(tmp_path / "test/cat/0.png", tmp_path / copy)
    data = sr.load_dataset(tmp_path)
    assert names(data.train, data.val, data.test) == sorted(
        {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.png")} - {copy}
    )


def test_a_macos_folder_name_is_the_class_that_a_user_types(tmp_path):
    decomposed = unicodedata.normalize("NFD", "bée")
    fill(tmp_path, f"train/{decomposed}", "test/bée")
    for name in ("bée", decomposed):
        data = sr.load_dataset(tmp_path, classes=[name])
        assert (data.classes, len(names(data.train, data.val)), len(data.test)) == (["bée"], 3, 3)
    assert sr.load_dataset(tmp_path).classes == ["bée"]
