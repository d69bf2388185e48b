"""The dense explainers against their oracles, and what holds for every explainer."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from PIL import Image
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget
from torch import nn

import subreg_lib as sr
from subreg_lib.attribution.cam import activations
from subreg_lib.attribution.dense import EXPLAINERS
from subreg_lib.models import vit
from subreg_lib.models.prompts import add_prompts
from subreg_lib.models.runtime import Classifier, inference, placement
from tests import peers, reference, toys
from tests.toys import FLOAT32

DENSE = ["gradcam", "gradcam++", "scorecam", "rollout", "grad_eclip"]
ALL = ["smdl", *DENSE]


def heat(model, images, method, **options):
    exact = {} if placement(model)[1] == torch.float64 else FLOAT32
    return np.stack([e.heatmap for e in sr.explain(model, images, method=method, **exact | options)])


def peer_maps(model, images, method):
    with peers.explainer(model, method) as cam:
        return cam(images, [ClassifierOutputTarget(int(target)) for target in toys.predictions(model, images)])


def assert_agree(ours, theirs):
    informative = [(a, b) for a, b in zip(ours, theirs, strict=True) if a.any() or b.any()]
    assert informative
    for a, b in informative:
        assert np.corrcoef(a.ravel(), b.ravel())[0, 1] > 0.999


@pytest.mark.parametrize("method", peers.CAMS)
@pytest.mark.parametrize("make", [toys.vit, toys.resnet])
def test_cams_agree_with_pytorch_grad_cam(make, method):
    model = make()
    images = toys.pictures(3, (32, 32) if make is toys.vit else (96, 128))
    assert_agree(heat(model, images, method), peer_maps(model, images, method))


def test_the_cam_layer_of_a_module_from_elsewhere_is_its_last_feature_map():
    torch.manual_seed(0)
    model, images = torchvision.models.resnet18(num_classes=5).eval(), toys.pictures(2, (96, 96))
    assert_agree(heat(model, images, "gradcam"), peer_maps(model, images, "gradcam"))


@pytest.mark.parametrize("name", ["deit_tiny_patch16_224.fb_in1k", "resnet18.a1_in1k"])
def test_cams_agree_on_real_photographs(name):
    test = sr.load_dataset(toys.samples("imagenet_val200")).test
    model = sr.load_model(name, device="cpu")
    images = sr.load_batch(model, test.spread(6)).images
    for method in peers.CAMS:
        some = images[:1] if method == "scorecam" else images
        if method != "scorecam" or vit.is_vit(model):
            assert_agree(heat(model, some, method), peer_maps(model, some, method))


@pytest.mark.parametrize("variant", ["plain", "distilled", "registers", "qk norm", "layer scale", "clip"])
def test_rollout_and_grad_eclip_are_their_plain_twins(variant):
    model, images = toys.vit(variant), toys.pictures(2)
    with inference(model, "float32") as net:
        rolled = EXPLAINERS["rollout"][0](net, images, None)[0]
        pruned = EXPLAINERS["rollout"][0](net, images, None, head_fusion="max", discard=0.5)[0]
        eclip = EXPLAINERS["grad_eclip"][0](net, images, torch.tensor([3, 3]))[0]
    torch.testing.assert_close(rolled.flatten(1), reference.rollout(model, images))
    torch.testing.assert_close(pruned.flatten(1), reference.rollout(model, images, torch.amax, 0.5))
    torch.testing.assert_close(eclip[1].flatten(), reference.grad_eclip(model, images[1], 3))


@pytest.mark.parametrize("prompts", [0, 29])
@pytest.mark.parametrize("variant", toys.VARIANTS)
def test_maps_have_the_patch_grids_shape_and_logits_are_the_models(variant, prompts):
    patch = toys.VARIANTS[variant][1].get("patch_size", 8)
    model = toys.vit(variant, img_size=14 * patch)  # 196 patches, and 196 + 29 is a square too
    if prompts:
        add_prompts(model, prompts, deep=variant != "plain")
    images = toys.pictures(2, (14 * patch,) * 2)
    with inference(model, "float32") as net:
        assert net.stock
        torch.testing.assert_close(net(images), model(images))
        torch.testing.assert_close(activations(net, images, None).logits, model(images))
        for method in DENSE:
            assert EXPLAINERS[method][0](net, images, None)[0].shape == (2, 14, 14)


def test_prompts_are_where_vpt_puts_them():
    for deep in (False, True):
        model, images = toys.vit("average"), toys.pictures(2)
        plain = copy.deepcopy(model)
        add_prompts(model, 3, deep=deep)
        x = vit.embed(plain, images)
        x = plain.blocks[0](torch.cat([x[:, :1], model.blocks.prompts0.tokens.expand(2, -1, -1), x[:, 1:]], 1))
        if deep:
            x = torch.cat([x[:, :1], model.blocks.prompts1.tokens.expand(2, -1, -1), x[:, 4:]], 1)
        torch.testing.assert_close(model(images), plain.head(plain.fc_norm(plain.blocks[1](x)[:, 4:].mean(1))))
        assert set(plain.state_dict()) < set(model.state_dict())


def test_prompt_mean_adds_the_mean_prompt_activation_to_each_patch():
    model, images, seen = toys.vit(), toys.pictures(2), []
    add_prompts(model, 3, deep=False)
    vit.blocks(model)[-1].norm1.register_forward_hook(lambda module, inputs, output: seen.append(output))
    plain, mean = (activations(Classifier(model), images, None, prompt_mean=flag) for flag in (False, True))
    torch.testing.assert_close(mean.values, plain.values + seen[0][:, 1:4].mean(1)[..., None, None])
    assert torch.equal(mean.logits, plain.logits)
    assert torch.equal(mean.gradients, plain.gradients)


def spot_reader():
    """A one-block ViT on 32x64 whose class token attends to bright patches, and whose class 0 grows with them."""
    model = toys.vit(img_size=(32, 64), depth=1)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.fill_(1.0 if "norm" in name and name.endswith("weight") else 0.0)
        attn = model.blocks[0].attn
        model.patch_embed.proj.weight[0] = 1 / 192
        model.patch_embed.proj.bias[1] = model.cls_token[..., 1] = 1
        attn.qkv.bias[0] = attn.qkv.weight[24, 0] = attn.qkv.weight[48, 0] = attn.qkv.bias[25] = 1
        attn.proj.weight[0, 0] = model.head.weight[0, 0] = 0.3
    return model


class OnePatch(nn.Module):
    """A CNN whose class 0 is the mean of its single feature map."""

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.AvgPool2d(8), nn.ReLU(inplace=True))

    def forward(self, x):
        return F.pad(self.features(x[:, :1]).mean((2, 3)), (0, 1))


@pytest.mark.parametrize(("make", "method"), [*((spot_reader, m) for m in ALL), *((OnePatch, m) for m in ALL[:4])])
def test_the_peak_is_on_the_one_patch_that_matters_and_follows_a_flip(make, method):
    image = torch.zeros(3, 32, 64)
    image[:, 8:16, 48:56] = 1
    options = {"regions": torch.arange(32).view(4, 8).repeat_interleave(8, 0).repeat_interleave(8, 1), "fill": 0.0}
    if make is OnePatch and method != "smdl":
        options["layer"] = "features"
    maps = heat(make(), torch.stack([image, image.flip(-1)]), method, target=0, **options)
    if method == "smdl" and not maps.any():  # nothing changes after the first pick, so only the order tells
        found = sr.explain(make(), [image, image.flip(-1)], target=0, **options)
        maps = [e.regions == e.order[0] for e in found]
    peaks = [tuple(int(index) // 8 for index in np.unravel_index(m.argmax(), m.shape)) for m in maps]
    assert peaks == [(1, 6), (1, 1)]


@pytest.mark.parametrize("method", ALL)
def test_a_frozen_model_and_gradient_free_callers_get_the_same_map(method):
    model, images = toys.vit().double(), toys.pictures(2, dtype=torch.float64)
    expected = heat(model, images, method)
    assert expected.any()
    with torch.no_grad():
        assert np.array_equal(heat(model, images, method), expected)
    with torch.inference_mode():
        assert np.array_equal(heat(model, images.clone(), method, target=toys.predictions(model, images)), expected)
    np.testing.assert_allclose(heat(model.requires_grad_(False), images, method), expected, atol=1e-4)


def snapshot(model):
    return (
        [
            (m.training, len(m._forward_hooks), len(m._forward_pre_hooks), getattr(m, "fused_attn", None))
            for m in model.modules()
        ],
        [(p.requires_grad, p.grad.tolist()) for p in model.parameters()],
        torch.get_rng_state().tolist(),
        torch.is_grad_enabled(),
    )


@pytest.mark.parametrize("method", ALL)
def test_the_model_and_random_state_are_untouched_even_by_an_exception(method):
    model, images = toys.vit(drop_rate=0.5, drop_path_rate=0.5).train(), toys.pictures(2)
    model(images).sum().backward()
    model.blocks[0].eval()
    before = snapshot(model)
    assert np.array_equal(heat(model, images, method), heat(model, images, method))
    assert snapshot(model) == before

    def fail(*_):
        torch.rand(1)
        raise KeyboardInterrupt

    with model.head.register_forward_hook(fail), pytest.raises(KeyboardInterrupt):
        heat(model, images, method)
    assert snapshot(model) == before


@pytest.mark.parametrize("trouble", ["float16", "bfloat16", "huge logits", "black", "constant"])
@pytest.mark.parametrize("method", ALL)
def test_maps_are_finite_float32(method, trouble):
    model, image = toys.vit(), toys.pictures(1)[0]
    if trouble.endswith("16"):
        model = model.to(getattr(torch, trouble))
    elif trouble == "huge logits":
        model.head.weight.data *= 100 / model(image[None]).abs().max().item()
    else:
        image = np.full((32, 32, 3), 0 if trouble == "black" else 77, np.uint8)
    heatmap = sr.explain(model, image, method=method).heatmap
    assert (heatmap.dtype, heatmap.shape) == (np.float32, (32, 32))
    assert ((heatmap >= 0) & (heatmap <= 1)).all()


@pytest.mark.parametrize("target", [None, 2, [0, 4, 1]])
@pytest.mark.parametrize("method", ALL)
def test_a_batch_equals_single_calls(method, target):
    model, images = toys.vit().double(), toys.pictures(3)  # so that no near tie decides the order
    batch = sr.explain(model, images, method=method, target=target, chunk=2)
    for image, own, e in zip(images, target if isinstance(target, list) else [target] * 3, batch, strict=True):
        single = sr.explain(model, image, method=method, target=own)
        assert single.target == e.target == (e.target if own is None else own)
        np.testing.assert_allclose(single.heatmap, e.heatmap, atol=1e-3)


@pytest.mark.parametrize("method", ALL)
def test_maps_change_when_the_weights_are_randomised(method):
    first, second = (heat(toys.vit(seed=seed), toys.pictures(3), method, target=0) for seed in (0, 1))
    assert np.corrcoef(first.ravel(), second.ravel())[0, 1] < 0.7


def test_every_kind_of_image_gives_the_same_explanation_and_it_draws_itself(tmp_path):
    array = np.random.default_rng(0).integers(256, size=(40, 50, 3), dtype=np.uint8)
    Image.fromarray(array).save(path := tmp_path / "cat.png")
    model = toys.vit()
    model.pretrained_cfg["label_names"] = [r"$\nonsense{$"] * 5
    first, *others = (sr.explain(model, image) for image in (array, Image.fromarray(array), path, str(path)))
    assert all(np.array_equal(first.heatmap, other.heatmap) for other in others)
    assert first._repr_png_().startswith(b"\x89PNG")
    assert sr.explain(model, []) == []


def test_your_own_explainer():
    def gradient_times_input(model, images, targets):
        logits = model(images.requires_grad_())
        return (torch.autograd.grad(logits[range(len(images)), targets].sum(), images)[0] * images).sum(1)

    e = sr.explain(toys.Linear(torch.tensor([[1.0, -1], [4, 2]])), torch.ones(1, 2, 2), method=gradient_times_input)
    assert (e.method, e.heatmap.tolist()) == ("gradient_times_input", [[0.25, 0], [1, 0.5]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": [0, 1]}, "one for each of the 3 images"),
        ({"target": 5}, "target must be between 0 and 4, not 5"),
        ({"target": -1}, "target must be between"),
        ({"target": "cat"}, "index"),
        ({"method": "lime"}, "Unknown method 'lime'"),
        ({"method": "gradcam", "discard": 0.5}, "Unknown option 'discard'"),
        ({"method": "gradcam", "prompt_mean": True}, "has no prompts"),
        ({"regions": "hexagons"}, "Unknown regions"),
        ({"regions": np.zeros((8, 8), int)}, r"shape of the model's input, \(32, 32\)"),
        ({"regions": np.zeros((32, 32), int)}, "number of regions must be between 2 and 1024"),
        ({"grid": 33}, "grid must be between 2 and 32"),
        ({"weights": (0, 0, 0)}, "weight above 0"),
        ({"precision": "int8"}, "Unknown precision"),
        ({"search": "lazy"}, "Unknown search"),
        ({"images": toys.pictures(1, (16, 16))}, r"takes \(channel, 32, 32\)"),
        ({"images": np.zeros((32, 32, 3))}, "not float64"),
        ({"model": toys.resnet(), "method": "rollout"}, "needs a timm VisionTransformer"),
    ],
)
def test_bad_arguments_are_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        sr.explain(**{"model": toys.vit(), "images": toys.pictures(3)} | options)


@pytest.mark.parametrize("method", ALL)
def test_an_image_that_is_not_finite_is_refused(method):
    with pytest.raises(FloatingPointError, match="not finite"):
        sr.explain(toys.vit(), toys.pictures(1) * torch.nan, method=method)


def test_auto_keeps_gradcam_plus_plus_out_of_bfloat16(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    found = [sr.explain(toys.vit(), toys.pictures(1)[0], method=method) for method in ("gradcam", "gradcam++")]
    assert [e.precision for e in found] == ["bfloat16", "float32"]
