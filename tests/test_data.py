import functools
import hashlib
import http.server
import shutil
import tarfile
import threading

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import subreg_lib as sr
from subreg_lib.data import cub, demo, imagenet
from subreg_lib.data.pictures import read_image
from subreg_lib.models.preprocessing import Preprocessing, preprocessing_of
from tests import toys

TENCH, GOLDFISH, SHARK = "n01440764", "n01443537", "n01484850"


def write(path, content=None, size=(40, 20)):
    path.parent.mkdir(parents=True, exist_ok=True)
    if content is None:
        Image.new("RGB", size, "red").save(path, "JPEG")
    else:
        path.write_bytes(content.encode())
    return path


def xml(name, box, size=(40, 20)):
    corners = "".join(f"<{k}>{v}</{k}>" for k, v in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True))
    other = f"<object><name>other</name><bndbox>{corners}</bndbox></object>"
    return (
        f"<annotation><size><width>{size[0]}</width><height>{size[1]}</height></size>"
        f"<object><name>{name}</name><bndbox>{corners}</bndbox></object>{other}</annotation>"
    )


@pytest.mark.parametrize("kind", ["L", "CMYK", "RGBA", "P", "16-bit", "rotated", "png as jpg"])
def test_a_file_reads_as_a_viewer_shows_it(tmp_path, kind):
    shown = np.full((16, 32, 3), 255, np.uint8)
    shown[:8, :8] = 102
    picture, path = Image.fromarray(shown), tmp_path / "picture.JPG"
    if kind == "RGBA":  # the white part is transparent black
        Image.fromarray(np.dstack([shown * (shown < 255), 255 * (shown[..., 0] < 255)]).astype(np.uint8)).save(
            path, "PNG"
        )
    elif kind == "16-bit":
        Image.fromarray(shown[..., 0].astype(np.uint16) * 257).save(path, "PNG")
    elif kind == "rotated":
        exif = Image.Exif()
        exif[0x0112] = 6
        picture.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif, quality=100)
    elif kind in ("P", "png as jpg"):
        picture.convert("P" if kind == "P" else "RGB").save(path, "PNG")
    else:
        picture.convert(kind).save(path, quality=100)
    assert np.abs(np.asarray(read_image(path)).astype(int) - shown).max() <= 2


@pytest.mark.parametrize("size", [(500, 375), (333, 500), (100, 101), (224, 224)])
@pytest.mark.parametrize(
    "name", ["deit_tiny_patch16_224.fb_in1k", "vit_tiny_patch16_224.augreg_in21k_ft_in1k", "resnet18.a1_in1k"]
)
def test_preprocessing_is_timms(name, size):
    model = timm.create_model(name, **({} if "resnet" in name else {"depth": 1}))
    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(*size[::-1], 3), dtype=np.uint8))
    expected = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(picture)
    torch.testing.assert_close(preprocessing_of(model).for_evaluation(picture)[0], expected)


@pytest.mark.parametrize("seed", range(6))
def test_a_box_stays_on_its_object(seed):
    rng = np.random.default_rng(seed)
    width, height = rng.integers(150, 400, 2)
    x0, y0 = width // 2 - rng.integers(10, 70), height // 2 - rng.integers(10, 70)
    array = np.zeros((height, width, 3), np.uint8)
    array[y0:, x0 : x0 + 80] = 255  # runs off the bottom edge, and its box further still
    preprocessing = Preprocessing((48, 64), (0,) * 3, (1,) * 3, 0.875, ("center", "squash")[seed % 2])
    given = torch.tensor([[x0, y0, x0 + 80, height + 50], [0, 0, 2, 2]], dtype=torch.float32)
    image, boxes = preprocessing.for_evaluation(Image.fromarray(array), given)
    rows, columns = (image[0] > 0.5).nonzero().T
    assert len(boxes) == 1  # the corner box is cropped away
    assert boxes[0].tolist() == pytest.approx(
        [int(columns.min()), int(rows.min()), int(columns.max()) + 1, 48], abs=0.6
    )


def test_demo_boxes_are_exact_and_scenes_are_repeatable(monkeypatch):
    first, box = demo.draw_scene(3, np.random.default_rng(1))
    assert np.array_equal(first, demo.draw_scene(3, np.random.default_rng(1))[0])
    monkeypatch.setattr(demo, "_distractor", lambda rng: [])
    monkeypatch.setattr(demo, "_background", lambda rng: Image.new("RGBA", (demo.SIDE,) * 2))
    alone, box = demo.draw_scene(3, np.random.default_rng(1))
    assert alone.getbbox() == box


def test_splits_are_disjoint_and_a_limit_spreads_over_classes(data):
    assert repr(data) == "Dataset(8 classes, 56 train, 8 val, 16 test, synthetic)"
    assert len({record.name for split in (data.train, data.val, data.test) for record in split.records}) == 80
    assert sorted(record.label for record in data.train.spread(8).records) == list(range(8))
    assert data.train.spread(20).records[:8] == data.train.spread(8).records


def test_class_subsets(data):
    subset = sr.load_dataset("smoke", classes=[data.classes[5], data.classes[2]])
    names = {record.name: data.classes[record.label] for record in data.test.records}
    assert len(subset.test) == 4
    assert all(subset.classes[record.label] == names[record.name] for record in subset.test.records)
    assert sr.load_dataset("smoke", classes=3).classes == data.classes[:3]


def test_cub_index_files_as_windows_saves_them(data, tmp_path):
    shutil.copytree(data.train.root, tmp_path / "CUB_200_2011")
    for path in (tmp_path / "CUB_200_2011").glob("*.txt"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b" \r\n").replace(b" ", b"\t", 1) + b"\r\n")
    assert sr.load_dataset(tmp_path).train.records == data.train.records
    (tmp_path / "CUB_200_2011" / "bounding_boxes.txt").write_text("1 2 3 4 5\n")
    with pytest.raises(ValueError, match="box or split for image 2"):
        sr.load_dataset(tmp_path)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves a folder on loopback, with a fresh home for the downloads."""
    (tmp_path / "served").mkdir()
    monkeypatch.setenv("SUBREG_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.02,), daemon=True).start()
        yield tmp_path / "served", f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


def test_cub_download_is_checked_and_kept(data, server, monkeypatch):
    folder, address = server
    with tarfile.open(folder / "CUB_200_2011.tgz", "w:gz", compresslevel=1) as archive:
        archive.add(data.train.root, "CUB_200_2011")
    monkeypatch.setattr(cub, "URL", f"{address}/CUB_200_2011.tgz")
    with pytest.raises(OSError, match=r"Cannot get CUB .* MD5"):
        sr.load_dataset("cub200")
    monkeypatch.setattr(cub, "MD5", hashlib.md5((folder / "CUB_200_2011.tgz").read_bytes()).hexdigest())
    for _ in range(2):  # the second time, the server no longer has it
        with pytest.raises(ValueError, match="between 1 and 8, not 20"):  # read whole: it has the smoke set's classes
            sr.load_dataset("cub20")
        (folder / "CUB_200_2011.tgz").unlink(missing_ok=True)
    assert sr.load_dataset(sr.storage.home() / "downloads").test.records == data.test.records


@pytest.fixture
def kaggle(tmp_path):
    root = tmp_path / "imagenet"
    for synset in (TENCH, SHARK):
        for index in range(2):
            write(root / imagenet.IMAGES / "train" / synset / f"{synset}_{index}.JPEG")
    write(root / imagenet.ANNOTATIONS / "train" / SHARK / f"{SHARK}_0.xml", xml(SHARK, (8, 4, 40, 20), (80, 40)))
    write(root / imagenet.IMAGES / "val" / "a.JPEG")
    write(root / imagenet.IMAGES / "val" / "b.JPEG")
    write(root / imagenet.ANNOTATIONS / "val" / "b.xml", xml(TENCH, (1, 2, 3, 4)))
    write(root / "LOC_val_solution.csv", f"ImageId,PredictionString\na,{SHARK} 1 2 3 4 {SHARK} 5 6 7 8 \n")
    return root


def test_imagenet_boxes_from_csv_and_rescaled_xml(kaggle):
    data = sr.load_dataset("imagenet1k", kaggle)
    assert [(s.label, s.boxes.tolist()) for s in data.test] == [(1, [[1, 2, 3, 4], [5, 6, 7, 8]]), (0, [[1, 2, 3, 4]])]
    assert sorted(s.boxes.tolist() for s in [*data.train, *data.val]) == [[], [], [], [[4, 2, 20, 10]]]


def test_a_validation_only_subset_keeps_its_labels_under_a_1000_way_head(kaggle):
    shutil.rmtree(kaggle / imagenet.IMAGES / "train")
    data = sr.load_dataset(kaggle)
    model = toys.vit(num_classes=1000)
    model.head.bias.data[2] = 100
    rows = sr.evaluate(model, data.test, metrics=())
    assert (rows.label.tolist(), rows.correct.tolist()) == ([2, 0], [True, False])
    with pytest.raises(ValueError, match="needs training images"):
        sr.train(model, data)


def test_imagenet_in_class_folders_takes_kaggles_boxes(tmp_path):
    write(tmp_path / "val" / SHARK / "a.JPEG")
    write(tmp_path / "LOC_val_solution.csv", f"\ufeffImageId,PredictionString\r\n\r\na,{SHARK} 1 2 3 4\r\n,\r\n")
    assert sr.load_dataset("imagenet1k", tmp_path).test[0].boxes.tolist() == [[1, 2, 3, 4]]
    write(tmp_path / "LOC_val_solution.csv", f"ImageId,PredictionString\na,{SHARK} 1 2 3\n")
    with pytest.raises(ValueError, match=r"Line 2 of .*LOC_val_solution\.csv"):
        sr.load_dataset("imagenet1k", tmp_path)


def test_imagenet100_list_is_downloaded_and_checked(kaggle, server, monkeypatch):
    folder, address = server
    listing = write(folder / "imagenet100.txt", f"{SHARK}\n{GOLDFISH}\n")
    monkeypatch.setattr(imagenet, "SUBSET_URL", f"{address}/imagenet100.txt")
    with pytest.raises(OSError, match="wrong checksum"):
        sr.load_dataset("imagenet100", kaggle)
    monkeypatch.setattr(imagenet, "SUBSET_SHA256", hashlib.sha256(listing.read_bytes()).hexdigest())
    assert sr.load_dataset("imagenet100", kaggle).classes == [SHARK]


def test_class_folders_ignore_litter_and_keep_labels_when_a_class_is_missing(tmp_path):
    for name in ("train/ant/1.jpg", "train/ant/2.jpg", "train/bée/1.JPG", "train/bée/2.jpg", "val/bée/1.jpeg"):
        write(tmp_path / name)
    for litter in (".DS_Store", "train/ant/._1.jpg", "train/.ipynb_checkpoints/1.jpg", "train/ant/Thumbs.db"):
        write(tmp_path / litter, "litter")
    write(tmp_path / "val/bée/1.xml", xml("bée", (1, 2, 3, 4)))
    data = sr.load_dataset(tmp_path)
    assert (data.classes, len(data.train), len(data.val)) == (["ant", "bée"], 2, 2)
    assert [(sample.label, sample.boxes.tolist()) for sample in data.test] == [(1, [[1, 2, 3, 4]])]


def test_unsplit_class_folders_get_three_splits_and_no_box_scores(tmp_path):
    for index in range(20):
        write(tmp_path / f"class{index % 2}" / f"{index}.jpg")
    data = sr.load_dataset(tmp_path)
    assert (len(data.train), len(data.val), len(data.test)) == (16, 2, 2)
    assert sr.evaluate(toys.vit(num_classes=2), data.test, method="gradcam").epg.isna().all()


def test_a_truncated_image_is_named_before_training_starts(data, config, tmp_path, monkeypatch):
    root = shutil.copytree(data.train.root, tmp_path / "copy")
    bad = root / data.train.records[-1].name
    bad.write_bytes(bad.read_bytes()[:2000])
    monkeypatch.setattr(sr.training, "fit", None)
    with pytest.raises(ValueError, match=f"Cannot read the image .*{bad.name}"):
        sr.train(toys.vit(), sr.load_dataset(root), "baseline", config)


def test_what_is_not_there_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no data folder at .*nowhere"):
        sr.load_dataset("cub20", tmp_path / "nowhere")
    with pytest.raises(ValueError, match="Unknown data set or folder 'cub2'"):
        sr.load_dataset("cub2")
    with pytest.raises(ValueError, match="holds no data set"):
        sr.load_dataset(tmp_path)
    with pytest.raises(ValueError, match="give your copy"):
        sr.load_dataset("imagenet1k")
    with pytest.raises(FileNotFoundError, match=r"no image at cat\.jpg"):
        sr.explain(toys.vit(), "cat.jpg")


def test_the_real_samples_load():
    birds = sr.load_dataset("cub20", toys.samples("cub20"))
    assert (len(birds.train), len(birds.val), len(birds.test)) == (540, 60, 515)
    assert birds.test[0].boxes.tolist() == [[60, 27, 385, 331]]
    assert len(sr.load_dataset("imagenet100", toys.samples("imagenet_val200")).test) == 99
    by_xml = sr.load_dataset(toys.samples("imagenet_xml_sample"))
    for picture, _, boxes in [*by_xml.train, *by_xml.test]:
        assert len(boxes)
        assert (boxes[:, 2:] <= torch.tensor(picture.size)).all()
