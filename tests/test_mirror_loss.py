"""Mirror consistency: its views, and each of its terms."""

import copy

import pytest
import torch
import torch.nn.functional as F

import subreg_lib as sr
from subreg_lib.losses.base import generators
from subreg_lib.losses.consistency import draw_views
from tests import toys

SEEDS = [3, 4, 5, 6]


def confident(model, images):
    model.head.weight.data *= 30 / model(images).abs().max().item()
    return model


def test_views_show_a_few_regions_and_favour_the_salient_ones():
    (generator,), saliency = generators([0], 1), torch.randperm(16, generator=torch.Generator().manual_seed(0))
    keep = torch.stack([draw_views(saliency, 2, generator) for _ in range(2000)])
    assert keep[:, :2].sum(2).unique().tolist() == [1, 2, 3]
    assert (~keep[:, 2]).sum(1).unique().tolist() == [1, 2, 3, 4, 5, 6]
    assert keep[:, 3].all()
    single = keep[:, 0][keep[:, 0].sum(1) == 1].float().mean(0)[saliency.argsort(descending=True)]
    chance = 1 / torch.arange(1, 17) ** 2
    torch.testing.assert_close(single, chance / chance.sum(), atol=0.05, rtol=0)


def test_the_terms_are_those_of_a_plain_loop():
    images = toys.pictures(4, dtype=torch.float64)
    start = confident(toys.vit().double(), images)
    model, labels = copy.deepcopy(start), toys.predictions(start, images)
    model.head.bias.data[0] += 1
    labels[0] = (labels[0] + 1) % 5  # the starting model is wrong here, so it is no anchor
    expected = []
    for image, label, generator in zip(images, labels.tolist(), generators(SEEDS, 4), strict=True):
        heat = torch.from_numpy(sr.explain(model, image, method="grad_eclip", target=label).heatmap)
        keep = draw_views(F.avg_pool2d(heat[None], 8).flatten(), 2, generator)
        views = image * keep.view(4, 1, 4, 4).repeat_interleave(8, 2).repeat_interleave(8, 3)
        z = torch.stack([model(views), model(views.flip(-1))]).log_softmax(2)
        target = (start(image[None]) + start(image[None].flip(-1)))[0] / 2
        centred, goal = z - z.mean(2, keepdim=True), target - target.mean()
        sure = target.softmax(0)[label] > 0.8
        expected.append(
            {
                "mirror": (centred[0] - centred[1]).square().mean() / centred.square().mean(),
                "masked_cross_entropy": -z[:, :2, label].mean(),
                "cross_entropy": -z[:, 3, label].mean(),
                "deletion": z[:, 2, label].exp().mean() * (keep[2].sum() <= 13),
                "anchor": 5 * sure * (centred[:, 3] - goal).square().mean() / goal.square().mean(),
            }
        )
    actual = sr.MirrorConsistencyLoss(start=start, fill=0.0).terms(model, images, labels, SEEDS)
    assert actual.keys() == expected[0].keys()
    for name, term in actual.items():
        assert term.item() == pytest.approx(sum(one[name].item() for one in expected) / 4, rel=1e-4), name
        assert term > 0, name


def test_the_penalty_is_zero_only_for_a_symmetric_model_and_shrinking_the_logits_does_not_help():
    images, labels, weight = torch.rand(4, 1, 8, 8), torch.zeros(4, dtype=torch.long), torch.rand(8, 8)
    loss = sr.MirrorConsistencyLoss(fill=0.0)
    symmetric, plain, shrunk = (
        loss.terms(toys.Linear(w), images, labels, SEEDS) for w in (weight + weight.flip(1), weight, weight / 10)
    )
    assert symmetric["mirror"] < 1e-10 < 1e-3 < plain["mirror"]
    assert shrunk["mirror"].item() == pytest.approx(plain["mirror"].item(), rel=1e-3)
    assert loss.combine(plain).item() == pytest.approx(
        (loss.weight * plain["mirror"] + plain["masked_cross_entropy"] + plain["deletion"]).item()
    )


def test_a_new_head_is_no_anchor_and_the_control_has_cross_entropy_alone():
    model, images = toys.vit(), toys.pictures(4)
    labels = toys.predictions(model, images)
    model.reset_classifier(5)
    assert sr.MirrorConsistencyLoss(start=model).terms(model, images, labels)["anchor"] == 0
    control = sr.MirrorConsistencyLoss(start=model, weight=0)
    terms = control.terms(model, images, labels)
    assert control.combine(terms) == terms["masked_cross_entropy"]


def test_the_anchor_stays_where_the_model_started():
    images = toys.pictures(4)
    model = confident(toys.vit(), images)
    loss, before = sr.MirrorConsistencyLoss(start=model), copy.deepcopy(model.state_dict())
    loss(model, images, toys.predictions(model, images)).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert not model.head.weight.equal(before["head.weight"])
    torch.testing.assert_close(loss.teacher.state_dict(), before)
