"""The consistency loss: its random transforms, and each of its terms."""

import copy
import math
import pickle

import pytest
import torch
import torch.nn.functional as F

import subreg_lib as sr
from subreg_lib.keys import key
from subreg_lib.losses.base import generators
from subreg_lib.losses.consistency import ConsistencyLoss, draw_views
from subreg_lib.objective import Objective
from subreg_lib.transforms import FLIP, TRANSFORMS
from tests import toys

SEEDS = [3, 4, 5, 6]
UPSIDE_DOWN = sr.Transform("upside_down", lambda x: x.flip(-2))


@pytest.fixture
def batch():
    """A model that is sure of its predictions, in float64, with images and those predictions."""
    model, images = toys.vit().double(), toys.pictures(4, dtype=torch.float64)
    model.head.weight.data *= 30 / model(images).abs().max().item()
    return model, images, toys.predictions(model, images)


def moves(transforms, count=400):
    """Where each copy's centre comes from, as shares of the sides, and its steps to the right and down."""
    ramp = (torch.arange(32) + 0.5) / 32 - 0.5
    position = torch.stack(torch.meshgrid(ramp, ramp, indexing="xy")).expand(count, -1, -1, -1)
    regions, draws = toys.grid(4).expand(count, -1, -1), generators(range(count), count)
    middle = ConsistencyLoss(transforms=transforms).move(position, regions, draws)[0][..., 15:17, 15:17]
    return middle.mean((2, 3)), 32 * middle.diff(dim=3)[..., 0, 0], 32 * middle.diff(dim=2)[..., 0, 0]


def draw_transforms(generator):
    zoom, x, y = (2 * torch.rand(3, generator=generator) - 1).tolist()
    move = sr.Transform.affine("random", zoom=math.exp(0.225 * zoom), shift=(0.075 * x, 0.075 * y))
    return [move, FLIP] if torch.rand(1, generator=generator) < 0.5 else [move]


def test_the_terms_and_their_gradient_are_those_of_a_plain_loop(batch):
    start, images, labels = batch
    model, loss = copy.deepcopy(start), ConsistencyLoss(start=start, weight=7, anchor=3, sharpen=2, fill=0.0)
    model.head.bias.data[0] += 1
    labels[0] = (labels[0] + 1) % 5  # the starting model is wrong here, so it is no anchor
    rows = []
    for image, label, generator in zip(images, labels.tolist(), generators(SEEDS, 4), strict=True):
        heat = torch.from_numpy(sr.explain(model, image, method="grad_eclip", target=label).heatmap)
        keep = draw_views(F.avg_pool2d(heat[None], 8).flatten(), 1, generator, share=0.25)
        masks = moved_masks = keep[:, toys.grid(4)]
        moved = image[None]
        for transform in draw_transforms(generator):
            moved, moved_masks = transform(moved), transform.labels(moved_masks)
        z = torch.stack([model(image * masks[:, None]), model(moved * moved_masks[:, None])])  # (copy, view, class)
        teacher = (start(image[None]) + start(moved))[0].detach() / 2
        centred, goal = z - z.mean(2, keepdim=True), 2 * (teacher - teacher.mean())
        ratios = [(z[0, v] - z[1, v]).square().mean() / (centred[:, v].square().mean() + 0.25) for v in range(3)]
        drift = (centred - goal).square().mean() / goal.square().mean()
        rows.append(
            {
                "consistency": sum(ratios) / 3,
                "masked_cross_entropy": -z.log_softmax(2)[:, 0, label].mean(),
                "cross_entropy": -z.log_softmax(2)[:, 2, label].mean(),
                "anchor": 3 * drift * (teacher.softmax(0)[label] > 0.8),
            }
        )
    expected = {name: sum(row[name] for row in rows) / 4 for name in rows[0]}
    actual = loss.terms(model, images, labels, SEEDS)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)  # the moves' matrices are float32
    assert min(actual.values()) > 0
    total = 7 * expected["consistency"] + expected["masked_cross_entropy"] + expected["anchor"]
    torch.testing.assert_close(
        toys.gradient(loss.combine(actual), model), toys.gradient(total, model), rtol=1e-3, atol=1e-3
    )


def test_a_samples_draws_come_from_its_seed_alone(batch):
    model, images, labels = batch
    loss, state = ConsistencyLoss(start=model), torch.get_rng_state()
    together = loss(model, images, labels), loss(model, images, labels)
    assert together[0] != together[1]
    torch.set_rng_state(state)
    alone = [loss.combine(loss.terms(model, images[[i]], labels[[i]], [seed])) for i, seed in enumerate(SEEDS)]
    torch.testing.assert_close(loss.combine(loss.terms(model, images, labels, SEEDS)), sum(alone) / 4)
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize(("name", "reach", "scale"), [("shift", 0.075, 0), ("zoom", 0, 0.225)])
def test_shift_and_zoom_go_both_ways_by_a_random_amount(name, reach, scale):
    centre, right, down = moves(name)
    amounts, limits = torch.column_stack([centre, right[:, 0].log()]), torch.tensor([reach, reach, scale])
    torch.testing.assert_close((-amounts.amin(0), amounts.amax(0)), (limits, limits), rtol=0.05, atol=1e-4)
    torch.testing.assert_close(down, right[:, :1] * torch.tensor([0, 1]), rtol=0, atol=1e-4)  # tilt is for measuring


def test_other_transforms_apply_to_half_of_the_images_and_no_copy_is_left_unmoved():
    assert (moves(["flip", "shift", "zoom"])[1][:, 0] < 0).sum().item() == pytest.approx(200, abs=30)
    _, right, down = moves(["flip", UPSIDE_DOWN])
    assert set(zip(right[:, 0].tolist(), down[:, 1].tolist(), strict=True)) == {(-1, 1), (1, -1), (-1, -1)}
    # Only the name asks for a random amount.
    assert moves(TRANSFORMS["zoom"], 9)[1][:, 0].tolist() == pytest.approx([1 / 1.15] * 9, abs=1e-4)


def test_the_penalty_is_zero_only_for_a_model_that_ignores_the_users_transform():
    images, labels = toys.pictures(4, (8, 8), dtype=torch.float64), torch.zeros(4, dtype=torch.long)
    weight, loss = images[0, 1], ConsistencyLoss(transforms=[UPSIDE_DOWN], fill=0.0)
    symmetric, mirrored, large, larger = (
        loss.terms(toys.Linear(w), images, labels, SEEDS)["consistency"].item()
        for w in (weight + weight.flip(0), weight + weight.flip(1), 1e3 * weight, 1e4 * weight)
    )
    assert symmetric < 1e-20 < 0.1 < mirrored
    assert large == pytest.approx(larger, rel=1e-3)  # the logits' size does not matter


def test_a_change_of_colour_leaves_the_hidden_pixels_alone(batch):
    model, images, labels = batch
    seen = []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    ConsistencyLoss(transforms=[sr.Transform("darker", recolour=lambda x: x - 1)], fill=0.0)(model, images, labels)
    plain, darker = seen[-1].chunk(2)
    assert (plain == 0).any()
    assert darker.equal(torch.where(plain == 0, 0, plain - 1))


def test_it_says_whether_it_trains_on_mirror_images():
    assert "flip" in ConsistencyLoss().transform_names
    assert "flip" in sr.MirrorConsistencyLoss().transform_names
    assert "flip" not in ConsistencyLoss(transforms=["shift", UPSIDE_DOWN]).transform_names


def test_the_method_has_the_losss_defaults_and_its_control_has_the_same_views_with_cross_entropy_alone(batch):
    model, images, labels = batch
    method, control = (Objective(model, name, sr.Config()) for name in ("consistency", "augmented"))
    assert key(method.parts[0][0]) == key(pickle.loads(pickle.dumps(ConsistencyLoss(start=model))))
    full, plain = (objective(images, labels, seeds=SEEDS)[1] for objective in (method, control))
    assert plain["loss"] == pytest.approx(full["cross_entropy"] + full["masked_cross_entropy"])
    assert full["loss"] > plain["loss"]


@pytest.mark.parametrize("bad", [{"weight": -1}, {"sharpen": 0}, {"views": 0}, {"transforms": []}])
def test_a_bad_setting_is_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        ConsistencyLoss(**bad)
