"""CAMs of other people's models, bare and wrapped, against pytorch-grad-cam at a layer that each test names."""

import copy

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from timm.models import vision_transformer
from torch import nn
from torchvision import models

import subreg_lib as sr
from tests import peers, toys

TINY = {"hidden_size": 24, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
HUB_VIT = TINY | {"image_size": 32, "patch_size": 8}
HUB_SWIN = {"image_size": 32, "patch_size": 4, "embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2], "window_size": 2}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
TIMM_SWIN = {"img_size": 32, "embed_dim": 8, "depths": (2, 2), "num_heads": (1, 2), "window_size": 2}


def hub(name, **options):
    config = getattr(transformers, f"{name}Config")(**{"num_labels": 5} | options)
    return getattr(transformers, f"{name}ForImageClassification")(config)


def lively(make):
    """Large weights, as some of these models start with a head of zeros or blocks that do nothing."""
    torch.manual_seed(0)
    model = make().eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim > 1:
                parameter.normal_(0, 1.4 / parameter[0].numel() ** 0.5)
    return model


def heat(model, images, method="gradcam", **options):
    found = sr.explain(model, images, method=method, precision="float32", **{"target": 1} | options)
    return np.stack([e.heatmap for e in found])


def assert_same(ours, theirs):
    assert ours.any()
    np.testing.assert_allclose(ours, theirs, atol=0.02)


def block(name):
    return lambda: toys.vit(block_fn=getattr(vision_transformer, name))


GRID = peers.tokens(4, 4)
# Each model's CAM layer and layout, and the size of its input if that is not 32 x 32.
MODELS = {
    "transformers vit": (lambda: hub("ViT", **HUB_VIT), "vit.layers.1.layernorm_before", GRID),
    "transformers wide vit": (
        lambda: hub("ViT", **HUB_VIT | {"image_size": (16, 64)}),
        *("vit.layers.1.layernorm_before", peers.tokens(2, 8), (16, 64)),
    ),
    "transformers deit": (lambda: hub("DeiT", **HUB_VIT), "deit.layers.1.layernorm_before", peers.tokens(4, 4, 2)),
    "transformers beit": (lambda: hub("Beit", **HUB_VIT), "beit.layers.1.layernorm_before", GRID),
    "transformers registers": (
        lambda: hub("Dinov2WithRegisters", num_register_tokens=8, **HUB_VIT),
        *("dinov2_with_registers.encoder.layer.1.norm1", peers.tokens(4, 4, 9)),
    ),
    "transformers clip": (
        lambda: hub("CLIP", vision_config=HUB_VIT),
        "vision_model.encoder.layers.1.layer_norm1",
        GRID,
    ),
    "transformers siglip": (
        lambda: hub("Siglip", vision_config=HUB_VIT),
        *("vision_model.encoder.layers.1.layer_norm1", peers.tokens(4, 4, 0)),
    ),
    "transformers swin": (lambda: hub("Swin", **HUB_SWIN), "swin.layernorm", peers.tokens(4, 4, 0)),
    "transformers wide swin": (lambda: hub("Swinv2", **HUB_SWIN), "swinv2.layernorm", peers.tokens(3, 8, 0), (20, 64)),
    "transformers resnet": (lambda: hub("ResNet", embedding_size=8, **STAGES), "resnet.encoder.stages.1", None),
    "transformers convnext": (lambda: hub("ConvNext", num_stages=2, **STAGES), "convnext.encoder.stages.1", None),
    "transformers bit": (
        lambda: hub("Bit", embedding_size=8, num_groups=1, hidden_sizes=[32, 32], depths=[1, 1]),
        "bit.norm",
        None,
    ),
    "transformers mobilenet": (
        lambda: hub("MobileNetV2", depth_multiplier=0.25),
        "mobilenet_v2.conv_1x1",
        None,
        (64, 96),
    ),
    "transformers efficientnet": (
        lambda: hub("EfficientNet", width_coefficient=0.1, depth_coefficient=0.1, hidden_dim=128),
        *("efficientnet.encoder.top_activation", None, (64, 96)),
    ),
    "torchvision vit": (
        lambda: models.VisionTransformer(32, 8, 2, 2, 24, 48, num_classes=5),
        *("encoder.layers.encoder_layer_1.ln_1", GRID),
    ),
    "torchvision swin": (
        lambda: models.SwinTransformer([4, 4], 2, [1, 1], [1, 2], [2, 2], num_classes=5),
        *("norm", peers.channels_last),  # 4 x 4 x 4, so the shape does not tell the layout
    ),
    "torchvision shufflenet": (lambda: models.shufflenet_v2_x0_5(num_classes=5), "conv5", None, (64, 96)),
    "torchvision mobilenet": (lambda: models.mobilenet_v3_small(num_classes=5), "features", None, (64, 96)),
    "timm swin": (lambda: timm.create_model("swin_tiny_patch4_window7_224", **TIMM_SWIN), "norm", peers.channels_last),
    "timm eva": (lambda: timm.create_model("eva02_tiny_patch14_224", **toys.SMALL), "blocks.1.norm1", GRID),
    "timm beit": (lambda: timm.create_model("beit_base_patch16_224", **toys.SMALL), "blocks.1.norm1", GRID),
    "post-norm blocks": (block("ResPostBlock"), "blocks.0", GRID),
    "parallel blocks": (block("ParallelThingsBlock"), "blocks.0", GRID),
    "parallel scaling blocks": (block("ParallelScalingBlock"), "blocks.1.in_norm", GRID),
}


@pytest.mark.parametrize("name", MODELS)
def test_each_family_is_explained_at_its_documented_layer(name):
    make, layer, reshape, *size = MODELS[name]
    model, images = lively(make), toys.pictures(3, *size)
    expected = peers.maps(model, images, [1] * 3, layer, reshape)
    assert_same(heat(model, images), expected)
    assert_same(heat(Lightning(model), images), expected)


class Lightning(nn.Module):
    """Holds a second copy that it does not run, as a moving average is held."""

    def __init__(self, model, before=lambda x: x):
        super().__init__()
        self.average, self.model, self.before = copy.deepcopy(model), model, before

    def forward(self, images):
        return self.model(self.before(images))


class OwnHead(nn.Module):
    def __init__(self, model, frozen=False):
        super().__init__()
        self.backbone, self.head, self.frozen = copy.deepcopy(model), model.get_classifier(), frozen
        self.backbone.reset_classifier(0)

    def forward(self, images):
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.frozen):
            features = self.backbone.forward_features(images)
        return self.head(self.backbone.forward_head(features))


WRAPPERS = {"sequential": nn.Sequential, "own head": OwnHead, "frozen": lambda m: OwnHead(m, True), "held": Lightning}


@pytest.mark.parametrize("method", peers.CAMS)
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("make", [toys.vit, toys.resnet])
def test_a_wrapped_model_has_the_bare_models_map(make, wrapper, method):
    model, images = make(), toys.pictures(2, (32, 32) if make is toys.vit else (64, 96))
    wrapped = WRAPPERS[wrapper](model)
    assert_same(heat(wrapped, images, method), heat(model, images, method))
    assert not any("forward_features" in vars(m) or m._forward_pre_hooks or m._forward_hooks for m in wrapped.modules())


@pytest.mark.parametrize("wrapper", ["sequential", "own head", "held"])
@pytest.mark.parametrize("loss", [sr.GradCAMConsistencyLoss, sr.ContrastiveGradCAMLoss])
def test_a_wrapped_model_has_the_bare_models_loss(loss, wrapper):
    model, images, values = toys.vit().double(), toys.pictures(4, dtype=torch.float64), []
    for one in (model, WRAPPERS[wrapper](model)):
        torch.manual_seed(0)
        values.append(loss()(one, images, torch.arange(4)))
    torch.testing.assert_close(*values)


def test_a_wrapper_may_recolour_and_resize_but_not_move_the_picture():
    model, images = toys.vit(), toys.pictures(2)
    assert_same(heat(Lightning(model, lambda x: 2 * x.flip(1) - 1), images), heat(model, 2 * images.flip(1) - 1))
    resizing = Lightning(model, lambda x: F.interpolate(x, 32, mode="bilinear"))
    small = toys.pictures(2, (16, 16))
    assert_same(heat(resizing, small), peers.maps(resizing, small, [1, 1], "model.blocks.1.norm1", GRID))
    for move in (lambda x: x.flip(-1), lambda x: x.mT, lambda x: F.interpolate(x[..., 4:28, 4:28], 32)):
        with pytest.raises(ValueError, match="may not line up"):
            heat(Lightning(model, move), images)


class Twice(Lightning):
    def forward(self, images):
        return self.model(images) + self.average(images)


def test_a_model_with_two_backbones_needs_a_layer():
    model, images = toys.vit(), toys.pictures(2)
    with pytest.raises(ValueError, match="sees each image once"):
        heat(Twice(model), images)
    assert_same(heat(Twice(model), images, layer="model.blocks.1.norm1"), heat(model, images))


def test_an_unknown_model_needs_a_layer_and_unknown_tokens_a_reshape():
    tokens = [nn.Conv2d(3, 6, 8, 8), nn.Flatten(2), nn.Tanh(), nn.Flatten(), nn.Linear(96, 5)]
    model, images = lively(lambda: nn.Sequential(*tokens)), toys.pictures(2)
    with pytest.raises(ValueError, match="Give layer="):
        heat(model, images)
    with pytest.raises(ValueError, match="Give layer="):
        sr.ContrastiveGradCAMLoss()(model, images, torch.arange(2))
    for layer in ("0", model[0]):
        assert_same(heat(model, images, layer=layer), peers.maps(model, images, [1, 1], "0"))
        loss = sr.ContrastiveGradCAMLoss(layer=layer)
        assert toys.gradient(loss(model, images, torch.arange(2)), model).any()
        assert not list(loss.parameters())
    with pytest.raises(ValueError, match="or reshape="):
        heat(model, images, layer="2")
    options = {"layer": "2", "reshape": lambda x: x.unflatten(2, (4, 4))}
    assert_same(heat(model, images, **options), peers.maps(model, images, [1, 1], **options))


def test_a_named_layer_is_read_in_its_own_layout():
    model, images = toys.vit(), toys.pictures(2)
    assert_same(heat(model, images, layer="blocks.0"), peers.maps(model, images, [1, 1], "blocks.0", GRID))
    assert_same(heat(model, images, layer="patch_embed.proj"), peers.maps(model, images, [1, 1], "patch_embed.proj"))
    by_module, by_name = (
        sr.explain(model, images[0], method="gradcam", layer=layer, precision="bfloat16").heatmap
        for layer in (model.blocks[0], "blocks.0")
    )
    assert np.array_equal(by_module, by_name)
    convnext, images = lively(lambda: timm.create_model("test_convnext", ls_init_value=1.0)), toys.pictures(2, (64, 96))
    for layer, reshape in (("stages.2", None), ("stages.2.blocks.0.norm", peers.channels_last)):
        assert_same(heat(convnext, images, layer=layer), peers.maps(convnext, images, [1, 1], layer, reshape))


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ("blocks.7", "Unknown layer 'blocks.7'"),
        (nn.Identity(), "of another model"),
        ("blocks.1.attn.k_norm", "Cannot tell how"),
        ("head", "Cannot tell how"),
        ("blocks.1", "No gradient reaches"),
    ],
)
def test_a_layer_with_no_map_is_refused(layer, message):
    with pytest.raises(ValueError, match=message):
        heat(toys.vit(), toys.pictures(2), layer=layer)


@pytest.mark.parametrize("name", ["ResPostBlock", "ParallelThingsBlock", "ParallelScalingBlock"])
def test_other_blocks_are_searched_and_trained_and_attention_maps_work_or_say_what_does(name):
    model, images = lively(block(name)), toys.pictures(2)
    assert heat(model, images, "smdl").any()
    assert toys.gradient(sr.ContrastiveGradCAMLoss()(model, images, torch.arange(2)), model).any()
    for method in ("rollout", "grad_eclip"):
        if name == "ResPostBlock":
            assert heat(model, images, method).any()
        else:
            with pytest.raises(ValueError, match="Use method='gradcam'"):
                heat(model, images, method)


@pytest.mark.parametrize("name", ["timm vit", "timm cnn", "transformers vit"])
@pytest.mark.parametrize("loss", [sr.GradCAMConsistencyLoss, sr.ContrastiveGradCAMLoss])
def test_cam_losses_are_the_same_in_inference_mode_and_with_checkpointing(loss, name):
    make = {"timm vit": toys.vit, "timm cnn": toys.resnet}.get(name) or MODELS[name][0]
    model = lively(make).double().train(name != "timm cnn")
    images = toys.pictures(3, (64, 64) if name == "timm cnn" else (32, 32), dtype=torch.float64)

    def value():
        torch.manual_seed(0)
        return loss()(model, images.clone(), torch.arange(3))

    expected = value()
    with torch.inference_mode():
        torch.testing.assert_close(value(), expected.detach())
    model.set_grad_checkpointing() if "timm" in name else model.activation_checkpointing_enable()
    torch.testing.assert_close(toys.gradient(value(), model), toys.gradient(expected, model))
    assert model.grad_checkpointing if "timm" in name else model.is_activation_checkpointing


def test_gc_says_how_to_fit_a_model_of_one_size():
    model, images = lively(MODELS["torchvision vit"][0]), toys.pictures(2)
    with pytest.raises(AssertionError, match="shrink=True"):
        sr.GradCAMConsistencyLoss()(model, images, torch.arange(2))
    assert toys.gradient(sr.GradCAMConsistencyLoss(shrink=True)(model, images, torch.arange(2)), model).any()


@pytest.mark.slow
def test_googles_vit_has_pytorch_grad_cams_maps_on_photographs():
    model = sr.load_model("transformers:google/vit-base-patch16-224", device="cpu")
    paths = sorted(p for p in toys.samples("imagenette").rglob("*") if p.suffix.lower() in (".jpg", ".jpeg"))
    images = torch.stack([sr.preprocess(model, path) for path in (paths[0], paths[-1])])
    targets = model(images).logits.argmax(1).tolist()
    expected = peers.maps(model, images, targets, "vit.layers.11.layernorm_before", peers.tokens(14, 14))
    assert_same(heat(model, images, target=None), expected)
