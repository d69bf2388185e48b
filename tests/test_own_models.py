import argparse
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import skimage.data
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

import subreg_lib as sr
from subreg_lib.models.heads import class_ids
from tests import reference, toys
from tests.test_training import same_outputs

ARCHITECTURE = {"architecture": "vit_tiny_patch16_224", "patch_size": 8, "embed_dim": 24, "depth": 2}
CAT = Image.fromarray(skimage.data.chelsea())


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


SAVED = {
    "plain.pth": lambda state: state,
    "ddp.pt": lambda state: prefixed("module._orig_mod.", state),
    "timm.pth.tar": lambda state: {"state_dict": state, "epoch": 3, "args": argparse.Namespace(lr=1)},
    "tutorial.pt": lambda state: {"model_state_dict": prefixed("module.", state), "loss": 0.1},
    "lightning.ckpt": lambda state: {"state_dict": prefixed("net.backbone.", state)},
    "model.safetensors": None,
}


@pytest.mark.parametrize("name", SAVED)
def test_a_weights_file_loads_with_its_class_count_and_size(tmp_path, name):
    model, path = toys.vit(), tmp_path / name
    torch.save(SAVED[name](model.state_dict()), path) if SAVED[name] else save_file(model.state_dict(), path)
    loaded = sr.load_model(path, classes=list("edcba"), device="cpu", **ARCHITECTURE)
    assert same_outputs(model, loaded)
    assert sr.explain(loaded, CAT, target=0, method="gradcam").label == "e"


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_bad_weights_files_are_refused_by_cause_and_nothing_is_unpickled(tmp_path):
    torch.save(toys.vit().state_dict(), good := tmp_path / "good.pth")
    torch.save({"model": Trap(tmp_path / "sprung")}, tmp_path / "object.pth")
    torch.save({"epoch": 3}, tmp_path / "other.pth")
    (tmp_path / "raw.pth").write_bytes(pickle.dumps(Trap(tmp_path / "sprung"), 2))
    for name in ("half.pth", "half.safetensors"):
        (tmp_path / name).write_bytes(good.read_bytes()[:900])
    for name, message in {
        "object.pth": "not safe to load",
        "raw.pth": "not safe to load",
        "half.pth": "is damaged",
        "half.safetensors": "is damaged",
        "other.pth": "holds no state dict: its entries are epoch",
        "gone.pth": "no weights file",
    }.items():
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            sr.load_model(tmp_path / name, **ARCHITECTURE)
    assert not (tmp_path / "sprung").exists()
    with pytest.raises(ValueError, match="needs its architecture"):
        sr.load_model(good)
    with pytest.raises(ValueError, match=r"does not fit vit_tiny_patch16_224: it lacks blocks\.2\."):
        sr.load_model(good, **ARCHITECTURE | {"depth": 3})
    with pytest.raises(ValueError, match="list of 5 different names"):
        sr.load_model(good, classes=["a", "b"], **ARCHITECTURE)


def test_training_on_some_of_a_models_classes_in_another_order_keeps_what_it_knew(baseline, data, config):
    few = data.keep_classes([data.classes[i] for i in (5, 0, 2)])
    model, images = sr.train(baseline, few, "baseline", config.replace(lr=1e-12)), toys.pictures(2)
    torch.testing.assert_close(model(images), baseline(images)[:, [5, 0, 2]])


def test_plain_timm_loads_an_export_with_its_classes_and_preprocessing(baseline, data, tmp_path):
    folder = sr.export(baseline, tmp_path / "my model")
    CAT.save(tmp_path / "cat.png")
    script = """
import json, sys, timm, PIL.Image
model = timm.create_model("local-dir:" + sys.argv[1], pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
print(json.dumps([model.pretrained_cfg["label_names"], model(transform(PIL.Image.open(sys.argv[2]))[None]).tolist()]))
"""
    names, logits = json.loads(subprocess.check_output([sys.executable, "-c", script, folder, tmp_path / "cat.png"]))
    assert names == data.classes
    torch.testing.assert_close(torch.tensor(logits), baseline(sr.preprocess(baseline, CAT)[None]).detach())
    with pytest.raises(FileExistsError, match="not overwritten"):
        sr.export(baseline, folder)


@pytest.mark.parametrize("variant", ["distilled", "registers", "average", "cnn"])
def test_a_run_from_an_export_outlives_it(variant, data, config, tmp_path):
    model = sr.load_model("test_resnet", pretrained=False, img_size=48) if variant == "cnn" else toys.vit(variant)
    exported = sr.load_model(sr.export(model, tmp_path / "export"), device="cpu")
    assert same_outputs(model, exported)
    trained = sr.train(exported, data, "baseline", config.replace(tuning="linear"))
    (tmp_path / "export").rename(tmp_path / "gone")
    assert same_outputs(sr.load_model(sr.read_run(trained).folder), trained)


def test_what_timm_cannot_load_is_not_exported(baseline, data, config, tmp_path):
    with pytest.raises(ValueError, match="no place for prompts"):
        sr.export(sr.train(baseline, data, "baseline", config.replace(tuning="deep")), tmp_path / "out")
    altered = toys.vit()
    altered.blocks[0].mlp.act = torch.nn.Tanh()
    with pytest.raises(ValueError, match="would not compute what this one does"):
        sr.export(altered, tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


def test_a_plain_timm_module_exports(tmp_path):
    model = timm.create_model("deit_tiny_patch16_224", img_size=32, num_classes=3).eval()
    assert same_outputs(sr.load_model(sr.export(model, tmp_path / "out"), device="cpu"), model)


@pytest.fixture
def hub_folder(tmp_path):
    def save(processor=None):
        torch.manual_seed(0)
        sizes = {"hidden_size": 24, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = transformers.ViTConfig(image_size=32, patch_size=8, initializer_range=0.2, num_labels=3, **sizes)
        config.id2label = {0: "ant", 1: "bee", 2: "cat"}
        transformers.ViTForImageClassification(config).save_pretrained(tmp_path / "hub")
        (processor or transformers.ViTImageProcessor(size=32)).save_pretrained(tmp_path / "hub")
        return tmp_path / "hub"

    return save


def test_a_transformers_model_is_searched_trained_reloaded_and_exported(hub_folder, data, config, tmp_path):
    model = sr.load_model(hub_folder(), device="cpu").double()  # so that no near tie decides the order
    e = sr.explain(model, CAT, target=2, search="exact")

    def plain(images):
        return model(images).logits

    plain.pretrained_cfg = {"mean": (0.5,) * 3, "std": (0.5,) * 3}
    assert (e.label, e.order.tolist()) == (
        "cat",
        reference.search(plain, sr.preprocess(model, CAT).double(), toys.grid(4), 2)[0],
    )

    trained = sr.train(model, data, "subr+mirror", config.replace(search="exact", threshold=0.01))
    assert (class_ids(trained), class_ids(model)) == (data.classes, ["ant", "bee", "cat"])
    assert sr.read_run(trained).history.passed[1] > 0
    expected = sr.evaluate(trained, data.test, 2)
    for folder in (sr.read_run(trained).folder, sr.export(trained, tmp_path / "export")):
        assert sr.evaluate(sr.load_model(folder), data.test, 2).equals(expected)
    best = transformers.pipeline("image-classification", str(tmp_path / "export"), device="cpu")(CAT)[0]
    ours = trained(sr.preprocess(trained, CAT)[None]).logits.softmax(1)[0]
    assert best["score"] == pytest.approx(ours[data.classes.index(best["label"])].item(), abs=0.02)


@pytest.mark.slow
def test_googles_vit_knows_imagenets_classes():
    model = sr.load_model("transformers:google/vit-base-patch16-224")
    assert class_ids(model)[0] == "n01440764"
    e = sr.explain(model, CAT, grid=2)
    assert "cat" in e.label or "tabby" in e.label
    assert np.isfinite(e.heatmap).all()
