"""What a model is given: channels, its own preprocessing, and tensors that it cannot have meant."""

import subprocess
import sys

import numpy as np
import pytest
import skimage.data
import timm
import torch
import transformers
from PIL import Image
from torch import nn
from torchvision.transforms.v2 import functional

import subreg_lib as sr
from subreg_lib.models.inputs import check_input
from subreg_lib.models.preprocessing import Preprocessing, knows_preprocessing, preprocessing_of
from tests import toys
from tests.test_models_families import HUB_VIT, Lightning, hub

CAT = Image.fromarray(skimage.data.chelsea())
PIXELS = functional.pil_to_tensor(CAT.resize((32, 32)))[None].float()
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def with_grey_stem():
    model = toys.resnet()
    model.conv1[0] = nn.Conv2d(1, model.conv1[0].out_channels, 3, 2)
    return model


@pytest.mark.parametrize(
    "make", [lambda: toys.vit(in_chans=1), lambda: timm.create_model("test_resnet", in_chans=1), with_grey_stem]
)
def test_a_grey_model_takes_pictures(make):
    steps = preprocessing_of(model := make())
    grey = CAT.convert("L").resize(steps.size)
    sr.set_preprocessing(model, steps.size, steps.mean, steps.std)
    expected = (functional.pil_to_tensor(grey) / 255 - steps.mean[0]) / steps.std[0]
    torch.testing.assert_close(sr.preprocess(model, np.array(grey)[..., None]), expected)
    assert sr.explain(make(), CAT, grid=2).heatmap.shape == steps.size


@pytest.mark.parametrize("channels", [1, 2, 4, 13])
def test_any_number_of_channels_is_explained_loaded_and_exported(channels, tmp_path):
    model, image = toys.vit(in_chans=channels), torch.randn(channels, 32, 32)
    torch.save(model.state_dict(), tmp_path / "model.pth")
    loaded = sr.load_model(
        tmp_path / "model.pth", architecture="vit_tiny_patch16_224", patch_size=8, embed_dim=24, depth=2
    )
    exported = sr.load_model(sr.export(loaded, tmp_path / "export"), device="cpu")
    for method in ("smdl", "gradcam"):
        assert np.array_equal(*(sr.explain(one, image, method=method).heatmap for one in (model, exported)))
    with pytest.raises(ValueError, match=f"with {channels} channels"):
        sr.explain(model, toys.pictures(1))
    if channels > 1:
        with pytest.raises(ValueError, match="Give it tensors"):
            sr.explain(model, CAT)


def with_processor(folder, name, channels=3, **options):
    hub("ViT", **HUB_VIT, num_channels=channels).save_pretrained(folder)
    processor = getattr(transformers, f"{name}ImageProcessor")(**options)
    processor.save_pretrained(folder)
    return sr.load_model(folder, device="cpu"), processor


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ViT", {"size": 32}),
        ("ViT", {"size": 32, "image_mean": 0.4, "image_std": 0.2}),
        ("ViT", {"size": 32, "image_mean": 0.4, "image_std": 0.2, "channels": 1}),
        ("ViT", {"size": {"height": 24, "width": 40}, "do_rescale": False, "do_normalize": False}),
        ("DeiT", {"size": 39, "crop_size": 32}),
        ("ConvNext", {"size": {"shortest_edge": 32}, "crop_pct": 0.8}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        ("Bit", {"size": {"shortest_edge": 35}, "crop_size": 32, "do_normalize": False}),
        ("Levit", {"size": {"shortest_edge": 32}, "crop_size": 32}),
        ("PoolFormer", {"size": {"shortest_edge": 32}, "crop_size": 32, "crop_pct": 0.9}),
        ("CLIP", {"size": {"shortest_edge": 32}, "crop_size": 32}),
    ],
)
def test_a_transformers_model_gets_its_processors_own_pixels(tmp_path, name, options):
    model, processor = with_processor(tmp_path, name, **options)
    std = torch.tensor(preprocessing_of(model).std)[:, None, None]
    for picture in (CAT, CAT.crop((0, 0, 203, 300)), CAT.crop((0, 0, 330, 300))):
        picture = picture if len(std) == 3 else picture.convert("L")
        difference = (
            sr.preprocess(model, picture.convert("RGB")) - processor(picture, return_tensors="pt").pixel_values[0]
        )
        assert (difference * std).abs().max() < 2.5 / 255  # Pillow's resampling against torchvision's


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("MobileViT", {"size": {"shortest_edge": 36}, "crop_size": 32}),  # blue first
        ("ViT", {"do_resize": False}),
        ("Bit", {"size": {"shortest_edge": 32}, "do_center_crop": False}),
        (
            "Bit",
            {
                "size": {"shortest_edge": 24},
                "crop_size": 32,
                "image_mean": 0.5,
                "do_pad": True,
                "pad_size": {"height": 40, "width": 40},
            },
        ),
    ],
)
def test_a_processor_that_does_something_else_is_not_imitated(tmp_path, name, options):
    with pytest.raises(ValueError, match="set_preprocessing"):
        sr.preprocess(with_processor(tmp_path, name, **options)[0], CAT)


def test_a_wrapper_gets_its_models_preprocessing_only_if_nothing_comes_before_the_model():
    model = toys.vit()
    assert preprocessing_of(nn.Sequential(nn.Sequential(model), nn.Softmax(1))) == preprocessing_of(model)
    assert not knows_preprocessing(nn.Sequential(nn.BatchNorm2d(3), model))
    assert not knows_preprocessing(Lightning(model))


def test_a_weights_file_gets_no_preprocessing_where_its_architecture_has_several(tmp_path):
    torch.save(
        timm.create_model("vit_small_patch16_224", depth=1, img_size=32).state_dict(), file := tmp_path / "a.pth"
    )
    with pytest.raises(ValueError, match="set_preprocessing"):
        sr.preprocess(sr.load_model(file, architecture="vit_small_patch16_224", depth=1), CAT)
    assert preprocessing_of(sr.load_model(file, architecture="vit_small_patch16_224.dino", depth=1)).mean == IMAGENET[0]


@pytest.fixture(params=[(0.5, 0.5), IMAGENET])
def normalised(request):
    sr.set_preprocessing(model := toys.vit(), 32, *request.param)
    return model


def test_tensors_that_were_not_normalised_are_refused(normalised):
    steps = preprocessing_of(normalised)
    for images, span in [
        (PIXELS, "0..255"),
        (PIXELS / 12, "0..255"),
        (torch.full_like(PIXELS, 255), "0..255"),
        (functional.normalize(PIXELS, steps.mean, steps.std), "0..255"),
        (2 * PIXELS - 255, "0..255"),
        (PIXELS / 255, "0..1"),
        (PIXELS / 1000, "0..1"),
        ((PIXELS // 3 + 150) / 255, "0..1"),
        ((PIXELS / 255).half(), "0..1"),
    ]:
        with pytest.raises(ValueError, match=f"look like pixels in {span},"):
            sr.explain(normalised, images)
    with pytest.raises(ValueError, match=r"not torch\.uint8"):
        check_input(normalised, PIXELS.byte())


def test_normalised_tensors_pass_however_flat_or_pale(normalised):
    steps = preprocessing_of(normalised)
    flat = [torch.full_like(PIXELS, level) for level in (0, 128, 150, 255)]
    for pixels in (PIXELS, *flat, PIXELS // 2 + 128, PIXELS // 8 + 130, PIXELS / 4 + 170):
        check_input(normalised, functional.normalize(pixels / 255, steps.mean, steps.std))
    for images in (toys.pictures(64), torch.zeros_like(PIXELS), (PIXELS > 100).float()):
        check_input(normalised, images)


@pytest.mark.parametrize("scale", [1, 255])
def test_a_model_that_takes_plain_pixels_gets_them(scale):
    sr.set_preprocessing(model := toys.vit(), 32, 0, 1 / scale)
    check_input(model, PIXELS / 255 * scale)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mean": (123.7, 116.3, 103.5)}, "divide those"),
        ({"std": 58.4}, "divide those"),
        ({"std": 0}, "for pixels in 0..1"),
        ({"mean": float("nan")}, "for pixels in 0..1"),
        ({"mean": (0.5, 0.5), "std": (1, 1, 1)}, "one value for each channel"),
        ({"mean": (0.5,), "std": (0.5,)}, r"cannot take images of shape \(1, 32, 32\)"),
        ({"size": 48}, r"cannot take images of shape \(3, 48, 48\)"),
        ({"crop_pct": 87.5}, "crop_pct must be"),
        ({"interpolation": "cubic"}, "Unknown interpolation"),
    ],
)
def test_impossible_preprocessing_is_refused_and_not_kept(options, message):
    for model in (toys.vit(), nn.Sequential(toys.vit()), hub("ViT", **HUB_VIT)):
        before = knows_preprocessing(model) and preprocessing_of(model)
        with pytest.raises(ValueError, match=message):
            sr.set_preprocessing(model, **{"size": 32, "mean": 0.5, "std": 0.5} | options)
        assert before == (knows_preprocessing(model) and preprocessing_of(model))


@pytest.mark.parametrize(("crop_mode", "window"), [("center", (60, 10, 140, 90)), ("squash", (20, 10, 180, 90))])
def test_the_window_is_the_part_of_the_picture_that_the_input_shows(crop_mode, window):
    steps = Preprocessing((32, 32), (0,) * 3, (1,) * 3, 0.8, crop_mode)
    assert steps.window((200, 100)) == window
    assert steps.for_evaluation(Image.new("RGB", (200, 100)), torch.tensor([window]))[1].round().tolist() == [
        [0, 0, 32, 32]
    ]


def test_explaining_a_timm_model_does_not_import_transformers():
    script = """
import sys, torch, subreg_lib as sr
sr.explain(sr.load_model("test_vit", pretrained=False, img_size=32), torch.randn(3, 32, 32), method="gradcam")
assert "transformers" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
