import json
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image

import subreg_lib as sr
from tests import toys
from tests.test_data import write, xml

CLEAN = """path,label,split,xmin,ymin,xmax,ymax
pics/café 1.jpg,bée,train,1,2,11.5,12
pics/café 1.jpg,bée,train,3,4,13,14
pics/b.jpg,ant,train,,,,
pics/c.jpg,ant,val,0,0,5,5
pics/d.jpg,bée,test,5,6,30,19
"""
EXPECTED = [
    ("train", "pics/b.jpg", "ant", []),
    ("train", "pics/café 1.jpg", "bée", [[1, 2, 11.5, 12], [3, 4, 13, 14]]),
    ("val", "pics/c.jpg", "ant", [[0, 0, 5, 5]]),
    ("test", "pics/d.jpg", "bée", [[5, 6, 30, 19]]),
]
HEADER, BODY = CLEAN.split("\n", 1)
SAME = {
    "clean": CLEAN,
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace("11.5", "11,5"),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark": "\ufeff" + CLEAN,
    "Windows-1252": CLEAN.encode("cp1252"),
    "Excel's Unicode text": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "quotes and spaces": CLEAN.replace("bée", '"bée" '),
    "a note of two lines": CLEAN.replace("ymax", "ymax,note").replace("5,5", '5,5,"small,\nblurred"'),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "letter case": f"{HEADER.upper()}\n"
    + BODY.replace("pics/", "PICS/").replace(".jpg", ".JPG").replace("test", "Test"),
    "spaces": CLEAN.replace(",", " , ").replace("\n", "\xa0\n"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,,,,,\n\n"),
    "title rows": "My birds, spring 2026\nsep=,\n\n" + CLEAN,
    "a title that is a header's word": "Image\n" + CLEAN,
    "backslashes": CLEAN.replace("pics/", ".\\pics\\"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
    "quotes": "\n".join(",".join(f'"{cell}"' for cell in line.split(",")) for line in CLEAN.splitlines()),
    "an index and notes": "\n".join(f",{line},{'notes' if 'xmin' in line else ''}," for line in CLEAN.splitlines()),
    "other names": "File Name,Class,Subset,x1,y1,x2,y2\n" + BODY,
}
REFUSED = {
    "is not UTF-8": CLEAN.replace("é", "щиж").encode("cp1251"),
    "line 4 has an unclosed": CLEAN.replace("b.jpg,ant", 'b.jpg,"ant'),
    "line 2 has an unclosed": 'path,label,note\npics/b.jpg,ant,"big\npics/c.jpg,ant,\npics/d.jpg,ant,5"\n',
    "line 3 has an unclosed": 'path,label,note\npics/b.jpg,ant,\npics/c.jpg,ant,"big\npics/d.jpg,ant,"small"\n',
    "line 1 has an unclosed": 'path,"label\npics/b.jpg,ant\n',
    "needs the columns xmin": "path,label,x_center,y_center,width,height\npics/b.jpg,ant,5,5,4,4",
    "looks like shares": "path,x,y,w,h\npics/b.jpg,0,0.1,1.02,0.5",
    "no header": BODY,
    "lists no pictures": HEADER,
    "Line 4 .* no picture 'pics/x.jpg'": CLEAN.replace("b.jpg", "x.jpg"),
    "Line 5 .* label is empty": CLEAN.replace("ant,val", ",val"),
    "'Ant' and 'ant' .* look like one class": CLEAN.replace("ant,val", "Ant,val"),
    "control character": CLEAN.replace("ant,val", "ant\1,val"),
    "Rename 'species'": CLEAN.replace("label", "species"),
    "'label' and 'class' could both": CLEAN.replace("split", "class"),
    "split 'spare'": CLEAN.replace("val,0", "spare,0"),
    "listed with the label 'bée' and with 'ant'": CLEAN.replace("bée,train,3", "ant,train,3"),
    "listed with the split": CLEAN.replace("bée,train,3", "bée,test,3"),
    "more cells than the header": CLEAN.replace("11.5", "11,5"),
    "thousands separator": CLEAN.replace("11.5", '"1,150"'),
    "'' is not one": CLEAN.replace("30,19", "30,"),
    "not left, top, right, bottom": CLEAN.replace("5,6,30", "35,6,30"),
    "shares of the picture": CLEAN.replace("5,6,30,19", "0.1,0.2,0.5,0.9"),
    "a box needs the columns": CLEAN.replace("ymax", "ymx"),
}


def contents(data):
    return [
        (split, record.name, data.classes[sample.label] if sample.label >= 0 else None, sample.boxes.tolist())
        for split in ("train", "val", "test")
        for record, sample in zip(getattr(data, split).records, getattr(data, split), strict=True)
    ]


@pytest.fixture
def listed(tmp_path):
    for name in ("café 1", "b", "c", "d"):
        write(tmp_path / "pics" / f"{name}.jpg")

    def load(text, **options):
        (tmp_path / "list.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return sr.load_dataset(tmp_path / "list.csv", **options)

    return load


@pytest.mark.parametrize("kind", SAME)
def test_a_csv_as_people_save_it_loads_like_a_clean_one(listed, kind):
    assert contents(listed(SAME[kind])) == EXPECTED


@pytest.mark.parametrize("message", REFUSED)
def test_an_ambiguous_or_broken_csv_is_refused_by_cause(listed, message):
    with pytest.raises(ValueError, match=message):
        listed(REFUSED[message])


def test_width_and_height_are_the_boxs_beside_x_and_y_and_the_pictures_beside_corners(listed):
    for header, row in {
        "x,y,width,height": "5,6,10,4",
        "width,height,xmin,ymin,xmax,ymax": "80,40,10,12,30,20",
        "w,h,left,top,right,bottom": "10,4,5,6,15,10",
    }.items():
        assert contents(listed(f"image,{header}\npics/b.jpg,{row}")) == [("test", "pics/b.jpg", None, [[5, 6, 15, 10]])]


def test_numeric_labels_are_in_numeric_order_and_paths_can_start_elsewhere(listed, tmp_path):
    data = listed(f"file,label\nb.jpg,10\nc.jpg,2\n{tmp_path / 'pics/d.jpg'},2", root=tmp_path / "pics")
    assert (data.classes, sorted(row[1] for row in contents(data))) == (["2", "10"], ["b.jpg", "c.jpg", "d.jpg"])


def test_pictures_without_labels_get_the_scores_that_need_none(tmp_path):
    for name in ("a.jpg", "b.JPG"):
        write(tmp_path / name)
    data = sr.load_dataset(tmp_path)
    assert repr(data) == "Dataset(0 classes, 0 train, 0 val, 2 test, of which 2 unlabelled)"
    rows = sr.evaluate(toys.vit(), data.test, cache=tmp_path / ".cache")
    assert rows[["label", "correct", "epg", "pointing_game"]].isna().all(axis=None)
    assert rows[["predicted", "flip_iou", "insertion"]].notna().all(axis=None)
    with pytest.raises(ValueError, match=r"needs a label for every image, and a\.jpg has none"):
        sr.evaluate(toys.vit(), data.test, target="true")
    write(tmp_path / "test/deep/c.jpg")
    assert len(sr.load_dataset(tmp_path, labels=False).test) == 3


def coco(path, items, images=("1.jpg", "2.jpg", "3.jpg")):
    kinds = sorted({kind for _, kind, *_ in items})
    content = {
        "images": [{"id": i, "file_name": name, "width": 80, "height": 40} for i, name in enumerate(images)],
        "categories": [{"id": 7 + i, "name": kind} for i, kind in enumerate(kinds)],
        "annotations": [
            {"image_id": i, "category_id": 7 + kinds.index(kind), "bbox": box, "iscrowd": crowd}
            for i, kind, box, crowd in items
        ],
    }
    return write(path, "\ufeff" + json.dumps(content))


ITEMS = [
    (0, "Ant", [2, 4, 10, 10], 0),
    (0, "ant ", [0, 0, 80, 40], 1),
    (0, "bee", [0, 0, 2, 2], 0),
    (1, "bee", [0, 0, 8, 8], 0),
]


def test_cocos_layout_labels_by_the_largest_object_and_leaves_out_crowds(tmp_path):
    for n in (1, 2, 3):
        write(tmp_path / "val2017" / f"{n}.jpg")
    coco(tmp_path / "annotations/instances_val2017.json", ITEMS)
    data = sr.load_dataset(tmp_path)
    assert [row[2:] for row in contents(data)] == [("Ant", [[1, 2, 6, 7]]), ("bee", [[0, 0, 4, 4]]), (None, [])]
    rows = sr.evaluate(toys.vit(num_classes=2), data.test, method="uniform")
    assert (rows.correct.isna().tolist(), rows.correct.mean()) == ([False, False, True], 0.5)


def test_boxes_for_class_folders_come_from_coco_or_voc_files_by_name(tmp_path):
    for name in ("ant/1.jpg", "bee/2.png", "bee/3.jpg"):
        write(tmp_path / "pictures/test" / name)

    def boxes(source):
        return [row[3] for row in contents(sr.load_dataset(tmp_path / "pictures", boxes=source))]

    assert boxes(coco(tmp_path / "a.json", ITEMS)) == [[[1, 2, 6, 7]], [[0, 0, 4, 4]], []]
    assert boxes(coco(tmp_path / "a.json", [(2, "insect", [0, 0, 8, 8], 0)])) == [[], [], [[0, 0, 4, 4]]]
    write(tmp_path / "xml/3.xml", xml("Bee", (2, 2, 8, 8), (80, 40)))
    assert boxes(tmp_path / "xml") == [[], [], [[1, 1, 4, 4]]]
    write(tmp_path / "pictures/test/ant/3.jpg")
    for message, source in {
        "Cannot tell whether 3.xml": tmp_path / "xml",
        "none of the classes": coco(tmp_path / "b.json", [(0, k, [0, 0, 8, 8], 0) for k in "xy"], ["1.jpg"]),
        "No annotation in": coco(tmp_path / "c.json", [], ["9.jpg"]),
        "does not fit COCO": write(tmp_path / "d.json", "[]"),
        "not valid JSON": write(tmp_path / "e.json", "{"),
    }.items():
        with pytest.raises(ValueError, match=message):
            boxes(source)
    (tmp_path / "xml/bee").mkdir()
    (tmp_path / "xml/3.xml").rename(tmp_path / "xml/bee/3.xml")
    assert boxes(tmp_path / "xml") == [[], [], [], [[1, 1, 4, 4]]]


def test_vocs_parts_are_not_objects_and_a_difficult_one_is_not_the_label(tmp_path):
    def box(side):
        return f"<bndbox><xmin>0</xmin><ymin>0</ymin><xmax>{side}</xmax><ymax>{side}</ymax></bndbox>"

    person = f"<object><name>person</name><part><name>head</name>{box(2)}</part>{box(9)}</object>"
    sofa = f"<object><name>sofa</name><difficult>1</difficult>{box(19)}</object>"
    root = tmp_path / "VOCdevkit/VOC2012"
    write(root / "JPEGImages/1.jpg")
    write(root / "Annotations/1.xml", f"<annotation>{sofa}{person}</annotation>")
    write(root / "ImageSets/Main/val.txt", "1\r\n")
    assert contents(sr.load_dataset(tmp_path)) == [("test", "JPEGImages/1.jpg", "person", [[0, 0, 9, 9]])]


@pytest.mark.parametrize("drawn_on", ["the upright picture", "the stored pixels"])
@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_a_box_is_on_its_object_in_a_rotated_photograph(tmp_path, orientation, drawn_on):
    stored, exif = np.zeros((20, 40, 3), np.uint8), Image.Exif()
    stored[2:8, 4:16], exif[0x0112] = 255, orientation
    Image.fromarray(stored).save(tmp_path / "1.png", exif=exif)
    upright = sr.load_dataset(tmp_path).test[0].picture
    box, size = (upright.getbbox(), (20, 40)) if "upright" in drawn_on else ((4, 2, 16, 8), (40, 20))
    write(tmp_path / "1.xml", xml("thing", box, size))
    assert sr.load_dataset(tmp_path).test[0].boxes[0].tolist() == list(upright.getbbox())


def test_a_box_past_the_edge_is_clipped_and_one_cropped_away_is_left_out(tmp_path):
    for name, box in {"1": (15, -9, 99, 99), "2": (0, 0, 4, 20)}.items():
        write(tmp_path / f"{name}.jpg")
        write(tmp_path / f"{name}.xml", xml("thing", box))
    model = toys.vit()
    sr.set_preprocessing(model, 32, (0.5,) * 3, (0.5,) * 3)  # the middle 20 x 20 pixels
    epg = sr.evaluate(model, sr.load_dataset(tmp_path).test, method="uniform", metrics=["boxes"]).epg
    assert epg.tolist() == pytest.approx([0.75, np.nan], nan_ok=True)


def test_every_unreadable_file_is_named_at_once(tmp_path):
    for name in ("1.jpg", "2.heic"):
        write(tmp_path / name, "not a picture")
    with pytest.raises(ValueError, match=r"(?s)1\.jpg.*2\.heic"):
        sr.load_dataset(tmp_path).test.check_readable()


@pytest.mark.parametrize("many", [1, 1000])
def test_a_fingerprint_follows_the_contents_and_not_the_place_or_time(tmp_path, monkeypatch, many):
    monkeypatch.setattr(sr.storage, "MANY_FILES", many)
    files = [write(tmp_path / folder / "1.jpg", "abc") for folder in "ab"]
    first, copy = (sr.load_dataset(file.parent).test.fingerprint() for file in files)
    files[1].write_text("abcd")
    assert first == copy != sr.load_dataset(files[1].parent).test.fingerprint()


def test_the_real_detection_samples_load():
    voc, coco = (sr.load_dataset(toys.samples(name)) for name in ("voc_sample", "coco_sample"))
    assert (len(contents(voc)), len(contents(coco))) == (20, 16)
    assert sum(label is None for _, _, label, _ in contents(coco)) == 2
    for split in (voc.train, coco.test):
        for picture, label, boxes in split:
            assert bool(len(boxes)) == (label >= 0)
            assert (boxes[:, 2:] <= torch.tensor(picture.size) + 1).all()
