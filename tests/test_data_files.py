"""Pixels, boxes and files are used as they were meant, or named in an error."""

import json
import shutil
import unicodedata
from contextlib import nullcontext

import numpy as np
import pytest
import tifffile
from PIL import Image

import subreg_lib as sr
from subreg_lib.data import pictures
from subreg_lib.data.pictures import as_viewed, read_image
from tests.test_data import write, xml
from tests.test_data_splits import fill, names
from tests.test_own_data import coco, contents

RAMP = np.linspace(0.1, 0.9, 64).reshape(8, 8)


def shows_the_ramp(picture):
    return np.abs(np.asarray(picture) - 255 * RAMP[..., None]).max() <= 1.5


@pytest.mark.parametrize(
    ("dtype", "white"),
    [
        *(("uint16", 2**bits - 1) for bits in (8, 10, 12, 14, 16)),
        (">u2", 4095),
        ("int16", 4095),
        ("int32", 65535),
        ("uint32", 255),
        ("float32", 1),
        ("float32", 255),
        ("float32", 65535),
    ],
)
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_a_deep_tiff_shows_its_picture(tmp_path, dtype, white, compression):
    tifffile.imwrite(tmp_path / "1.tif", (RAMP * white).astype(dtype), compression=compression)
    assert shows_the_ramp(read_image(tmp_path / "1.tif"))
    with Image.open(tmp_path / "1.tif") as picture:
        assert shows_the_ramp(as_viewed(picture))


@pytest.mark.parametrize(("dtype", "white"), [("uint8", 255), ("uint16", 4095), ("uint16", 65535), ("float32", 1)])
def test_min_is_white_is_not_inverted(tmp_path, dtype, white):
    tifffile.imwrite(tmp_path / "1.tif", ((1 - RAMP) * white).astype(dtype), photometric="miniswhite")
    assert shows_the_ramp(read_image(tmp_path / "1.tif"))


@pytest.mark.parametrize(("white", "stated"), [(65535, 65535), (4095, 4095), (1023, 65535)])
def test_a_deep_pgm_or_png_shows_its_picture(tmp_path, white, stated):
    (tmp_path / "1.pgm").write_bytes(f"P5 8 8 {stated}\n".encode() + (RAMP * white).astype(">u2").tobytes())
    Image.fromarray((RAMP * white).astype(np.uint16)).save(tmp_path / "1.png")
    assert shows_the_ramp(read_image(tmp_path / "1.pgm"))
    assert shows_the_ramp(read_image(tmp_path / "1.png"))


def test_16_bit_colour_shows_its_picture(tmp_path):
    tifffile.imwrite(tmp_path / "1.tif", np.dstack([RAMP * 65535] * 3).astype("uint16"))
    assert shows_the_ramp(read_image(tmp_path / "1.tif"))


@pytest.mark.parametrize(
    "values",
    [
        (RAMP * 2000 - 1000).astype("int16"),
        (RAMP * 1e6).astype("int32"),
        (RAMP * 1.2).astype("float32"),
        (RAMP * np.nan).astype("float32"),
        np.dstack([RAMP * 4095] * 3).astype("uint16"),
    ],
)
def test_a_picture_with_no_clear_white_is_refused_by_name(tmp_path, values):
    tifffile.imwrite(tmp_path / "scan.tif", values)
    with pytest.raises(ValueError, match=r"scan\.tif.* Save it in 8 bits"):
        read_image(tmp_path / "scan.tif")


def test_a_huge_jpeg_is_read_reduced_with_its_box_and_pillows_limit_stays(tmp_path, monkeypatch):
    """Both limits are scaled down, so that this picture stands for 200 megapixels."""
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 20_000)
    monkeypatch.setattr(pictures, "FULL_SIZE_PIXELS", 20_000)
    write(tmp_path / "1.jpg", size=(400, 200))
    sample = sr.load_dataset(write(tmp_path / "a.csv", "path,x,y,w,h\n1.jpg,40,80,120,40")).test[0]
    assert (sample.picture.size, sample.boxes.tolist()) == ((100, 50), [[10, 20, 40, 30]])
    assert Image.MAX_IMAGE_PIXELS == 20_000


@pytest.mark.parametrize("size", [(20000, 1), (1, 20000), (303, 3), (0, 0)])
def test_a_sliver_is_refused(tmp_path, size):
    with pytest.raises(ValueError, match=f"{size[0]}x{size[1]} pixels is too thin"):
        as_viewed(Image.new("RGB", size))
    if all(size):
        with pytest.raises(ValueError, match=r"sliver\.jpg.*too thin"):
            read_image(write(tmp_path / "sliver.jpg", size=size))


def test_every_file_that_pillow_reads_as_a_picture_is_used(tmp_path):
    used = {"1.ppm": "PPM", "2.tga": "TGA", "3.jp2": "JPEG2000", "4.jpe": "JPEG", "5.jpg_large": "JPEG", "6": "PNG"}
    for name, kind in (used | {"report.pdf": "PDF", "folder.ico": "ICO", "1.jpg.bak": "JPEG"}).items():
        Image.new("RGB", (16, 16)).save(tmp_path / name, kind)
    write(tmp_path / "README", "words")
    assert [row[1] for row in contents(sr.load_dataset(tmp_path))] == list(used)


@pytest.mark.parametrize("target", [".", "..", "../..", "again"])
def test_a_link_loop_adds_nothing(tmp_path, target):
    before = sr.load_dataset(fill(tmp_path / "set", "cat", "dog"))
    (tmp_path / "set/cat/again").symlink_to(target)
    assert sr.load_dataset(tmp_path / "set") == before


@pytest.mark.parametrize(("link", "target"), [("kitten", "cat"), ("dog/more", "../cat"), ("dog/9.png", "../cat/0.png")])
def test_a_link_that_repeats_pictures_is_named(tmp_path, link, target):
    (fill(tmp_path, "cat", "dog") / link).symlink_to(target)
    with pytest.raises(ValueError, match=f"A link makes .*{link}"):
        sr.load_dataset(tmp_path)


def test_links_to_pictures_elsewhere_are_followed(tmp_path):
    fill(tmp_path, "store/cat", "set/dog")
    (tmp_path / "set/cat").symlink_to("../store/cat")
    (tmp_path / "store/cat/back").symlink_to("../../set")
    data = sr.load_dataset(tmp_path / "set")
    assert (data.classes, len(names(data.train, data.val, data.test))) == (["cat", "dog"], 6)


def one_object(name, box=(2, 2, 8, 8)):
    return xml(name, box).replace("other", name)


@pytest.fixture
def boxes(tmp_path):
    """Loads an ant and a bée, and gives the distinct boxes of each."""
    write(tmp_path / "set/test/ant/1.jpg")
    write(tmp_path / "set/test/bée/2.jpg")
    return lambda **options: [set(map(tuple, row[3])) for row in contents(sr.load_dataset(tmp_path / "set", **options))]


@pytest.mark.parametrize(("crowd", "count"), [("0", 1), ("false", 1), (None, 1), (0.0, 1), ("1", 0), (True, 0)])
def test_cocos_crowd_flag_may_be_text(tmp_path, boxes, crowd, count):
    assert len(boxes(boxes=coco(tmp_path / "a.json", [(0, "ant", [2, 2, 8, 8], crowd)]))[0]) == count


def test_cocos_ids_may_be_text_but_not_repeated(tmp_path, boxes):
    path = coco(tmp_path / "a.json", [(0, "ant", [2, 2, 8, 8], 0)])
    write(path, path.read_text().replace('"image_id": 0', '"image_id": "0"'))
    assert boxes(boxes=path) == [{(1, 1, 5, 5)}, set()]
    write(path, path.read_text().replace('"id": 1', '"id": 0'))
    with pytest.raises(ValueError, match="listed twice"):
        boxes(boxes=path)


@pytest.mark.parametrize("box", [(0.1, 0.2, 0.5, 0.6), (0, 0, 1, 1), (0.2, 0.1, 1.03, 0.9)])
def test_boxes_as_shares_are_refused_in_coco_and_xml(tmp_path, boxes, box):
    write(tmp_path / "xml/1.xml", xml("ant", box))
    for source in (coco(tmp_path / "a.json", [(0, "ant", box, 0)]), tmp_path / "xml"):
        with pytest.raises(ValueError, match=f"{source.name}.*looks like shares"):
            boxes(boxes=source)


@pytest.mark.parametrize(
    ("first", "second", "counts"), [("insect", "insect", [1, 1]), ("ANT", "bée", [1, 1]), ("ant", "ant", [1, 0])]
)
def test_xml_beside_the_pictures_is_read_like_xml_given_as_boxes(tmp_path, boxes, first, second, counts):
    write(tmp_path / "set/test/ant/1.xml", one_object(first))
    write(tmp_path / "set/test/bée/2.XML", one_object(second))
    assert boxes() == boxes(boxes=tmp_path / "set") == [{(2, 2, 8, 8)} if count else set() for count in counts]


@pytest.mark.parametrize(("first", "second"), [("ant", "bees"), ("n01", "n02")])
def test_objects_named_otherwise_than_their_class_are_refused(tmp_path, boxes, first, second):
    write(tmp_path / "set/test/ant/1.xml", one_object(first))
    write(tmp_path / "set/test/bée/2.xml", one_object(second))
    with pytest.raises(ValueError, match="none of the classes"):
        boxes()


def test_an_annotation_never_goes_to_another_classs_picture(tmp_path, boxes):
    write(tmp_path / "xml/bée/1.xml", one_object("insect"))
    write(tmp_path / "xml/bée/2.xml", one_object("insect"))
    assert boxes(boxes=tmp_path / "xml") == [set(), {(2, 2, 8, 8)}]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_annotations_and_index_files_as_windows_saves_them(data, tmp_path, boxes, encoding):
    write(tmp_path / "xml/2.xml", "").write_text(
        '<?xml version="1.0" encoding="utf-8"?>' + xml("bée", (1, 1, 5, 5)), encoding
    )
    path = coco(tmp_path / "a.json", [(1, "bée", [2, 2, 8, 8], 0), (1, "ant", [0, 0, 4, 4], 0)])
    path.write_text(json.dumps(json.loads(path.read_bytes()), ensure_ascii=False), encoding)
    assert boxes(boxes=tmp_path / "xml") == boxes(boxes=path) == [set(), {(1, 1, 5, 5)}]

    root = shutil.copytree(data.train.root, tmp_path / "cub")
    (root / "images/0000.png").rename(root / unicodedata.normalize("NFD", "images/é.png"))
    for index in root.glob("*.txt"):
        index.write_text(index.read_text().replace("red", "rosé").replace("0000", "é"), encoding, newline="\r\n")
    birds = sr.load_dataset(root)
    assert birds.classes[0] == "rosé crest, blue wing, violet tail"
    assert all((root / name).exists() for name in names(birds.train, birds.val))


def test_xml_may_declare_its_encoding(tmp_path):
    write(tmp_path / "JPEGImages/1.jpg")
    text = '<?xml version="1.0" encoding="GB2312"?>' + one_object("猫")
    write(tmp_path / "Annotations/1.xml", "").write_text(text, "gb2312")
    assert sr.load_dataset(tmp_path).classes == ["猫"]


@pytest.mark.parametrize(
    ("bbox", "message"),
    [([10, 20, 60, 70], "as percentages do"), ([200, 100, 390, 290], "only as corners"), ([200, 100, 190, 190], None)],
)
def test_boxes_in_percent_or_as_corners_are_refused_and_true_ones_are_not(tmp_path, bbox, message):
    images = [{"id": n, "file_name": f"{n}.png", "width": 400, "height": 300} for n in range(20)]
    annotations = [{"image_id": n, "category_id": 1, "bbox": bbox} for n in range(20)]
    content = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "ant"}]}
    write(tmp_path / "boxes.json", json.dumps(content))
    Image.new("RGB", (400, 300)).save(tmp_path / "0.png")
    with pytest.raises(ValueError, match=message) if message else nullcontext():
        assert sr.load_dataset(tmp_path, boxes=tmp_path / "boxes.json").test[0].boxes.tolist() == [[200, 100, 390, 290]]
