"""GC and CGC, and what holds for every regulariser."""

import pytest
import torch
import torch.nn.functional as F

import subreg_lib as sr
from subreg_lib.losses.gradcam import composites, random_crops, warp
from subreg_lib.models.prompts import add_prompts
from tests import reference, toys

LOSSES = {
    "subr": lambda: sr.SubmodularRankingLoss(grid=2, **toys.OPEN_GATE),
    "gc": sr.GradCAMConsistencyLoss,
    "gc shrunk": lambda: sr.GradCAMConsistencyLoss(shrink=True, pooled=True),
    "cgc": sr.ContrastiveGradCAMLoss,
    "mirror": lambda: sr.MirrorConsistencyLoss(start=toys.vit()),
}


def seeded(function, *arguments):
    torch.manual_seed(7)
    return function(*arguments)


@pytest.mark.parametrize("pooled", [False, True])
def test_gc_is_the_plain_double_backward(pooled):
    model, twin = toys.vit().double(), toys.vit("dynamic size").double()
    images, labels = toys.pictures(5, dtype=torch.float64), torch.arange(5)
    composite, quadrant = seeded(composites, images, labels)
    expected, _ = reference.gc_loss(twin, images, labels, composite, quadrant.int().argmax(1), pooled)
    actual = seeded(sr.GradCAMConsistencyLoss(pooled=pooled), model, images, labels)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(toys.gradient(actual, model), toys.gradient(expected, twin))
    assert not model.dynamic_img_size


@pytest.mark.parametrize("pooled", [False, True])
def test_cgc_is_the_plain_double_backward(pooled):
    model, images = toys.vit().double(), toys.pictures(4, dtype=torch.float64)
    crops = seeded(random_crops, images, 0.08)
    expected, *_ = reference.cgc_loss(model, images, lambda x: warp(x, crops), pooled=pooled)
    actual = seeded(sr.ContrastiveGradCAMLoss(pooled=pooled), model, images, torch.arange(4))
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(toys.gradient(actual, model), toys.gradient(expected, model))


@pytest.mark.parametrize("labels", [[0, 1, 2, 3, 4, 0], [0, 0, 0, 1], [2, 2], [1]])
def test_a_composite_holds_the_image_once_and_otherwise_other_classes(labels):
    images = torch.arange(1.0, len(labels) + 1).view(-1, 1, 1, 1)
    tiles, quadrant = seeded(composites, images, torch.tensor(labels))
    for index, (own, where) in enumerate(zip(tiles.flatten(1).long() - 1, quadrant, strict=True)):
        assert own[where].tolist() == [index]
        others = {i for i, label in enumerate(labels) if label != labels[index]} or {-1}
        assert set(own[~where].tolist()) <= others
        assert len(set(own[~where].tolist())) == min(3, len(others))


def test_one_crop_serves_an_image_and_its_coarser_map():
    ramp = torch.linspace(0, 1, 16).expand(6, 1, 16, 16) + torch.linspace(0, 2, 16)[:, None]
    image = F.interpolate(ramp, size=64, mode="bilinear")
    crops = seeded(random_crops, image, 0.08)
    assert {True, False} == set((crops[:, 0, 0] < 0).tolist())
    torch.testing.assert_close(F.avg_pool2d(warp(image, crops), 4), warp(ramp, crops), atol=0.03, rtol=0)
    mirrored_left_half = torch.tensor([[[-0.5, 0, -0.5], [0, 1, 0]]])
    assert warp(torch.tensor([[[[0.0, 1, 2, 3]]]]), mirrored_left_half).flatten().tolist() == [1.25, 0.75, 0.25, 0]


@pytest.mark.parametrize("prompts", [None, "shallow", "deep"])
@pytest.mark.parametrize("name", LOSSES)
def test_a_regulariser_alone_matches_finite_differences(name, prompts):
    model, images = toys.vit().double(), toys.pictures(3, dtype=torch.float64)
    if prompts:
        add_prompts(model.requires_grad_(False), 3, deep=prompts == "deep")
    parameters = [p for key, p in model.named_parameters() if p.requires_grad and key != "pos_embed"]
    model.pos_embed.requires_grad_(False)  # timm resamples it in float32, too coarse for a difference
    labels, loss = toys.predictions(model, images), LOSSES[name]()
    seeded(loss, model, images, labels).backward()
    directions = [torch.randn_like(p) for p in parameters]
    slope = sum((p.grad * d).sum() for p, d in zip(parameters, directions, strict=True) if p.grad is not None)

    @torch.no_grad()
    def moved(step):
        for p, d in zip(parameters, directions, strict=True):
            p += step * d
        return seeded(loss, model, images, labels)

    assert slope.abs() > 1e-7
    assert float((moved(1e-7) - moved(-2e-7)) / 2e-7) == pytest.approx(float(slope), rel=1e-4)


@pytest.mark.parametrize("trouble", ["bfloat16", "autocast", "huge logits", "black", "constant"])
@pytest.mark.parametrize("name", LOSSES)
def test_gradients_stay_finite(name, trouble):
    model, images = toys.vit(), toys.pictures(4)
    if trouble == "bfloat16":
        model, images = model.bfloat16(), images.bfloat16()
    elif trouble == "huge logits":
        model.head.weight.data *= 100 / model(images).abs().max().item()
    elif trouble != "autocast":
        images = torch.full_like(images, -1.0 if trouble == "black" else 0.3)
    labels = toys.predictions(model, images)
    with torch.autocast("cpu", torch.bfloat16, enabled=trouble == "autocast"):
        loss = seeded(LOSSES[name](), model, images, labels)
    assert loss.dtype == torch.float32
    assert loss.isfinite()
    assert toys.gradient(loss, model).isfinite().all()


@pytest.mark.parametrize("name", ["gc", "cgc"])
def test_cam_losses_leave_fused_attention_on_and_work_on_a_cnn(name):
    model, images = toys.vit(), toys.pictures(4)
    assert toys.gradient(LOSSES[name]()(model, images, torch.arange(4)), model).any()
    assert all(block.attn.fused_attn for block in model.blocks)
    assert torch.backends.cuda.flash_sdp_enabled()
    cnn = toys.resnet()
    assert toys.gradient(seeded(LOSSES[name](), cnn, toys.pictures(4, (96, 96)), torch.arange(4)), cnn).any()


def test_a_batch_and_its_labels_must_fit():
    with pytest.raises(ValueError, match="a class index for each"):
        sr.SubmodularRankingLoss()(toys.vit(), toys.pictures(3), torch.arange(2))
