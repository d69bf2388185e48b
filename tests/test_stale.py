"""The drafted search of a model that is no ViT."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import subreg_lib as sr
from subreg_lib.attribution import scores, stale
from subreg_lib.attribution.views import Views
from subreg_lib.models.runtime import inference
from tests import reference, toys
from tests.test_draft import blobs


class BlackBox(nn.Module):
    """Runs a model out of autograd's sight, and counts the pictures."""

    def __init__(self, model, through=torch.Tensor.detach):
        super().__init__()
        self.model, self.through, self.pretrained_cfg, self.passes = model, through, model.pretrained_cfg, 0

    def forward(self, images):
        self.passes += len(images)
        return self.model(self.through(images))


def convolutional():
    """Its classes are patterns wider than a cell, so a region is worth more beside another."""
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 12, 8, 4), nn.Softshrink(0.5), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(48, 5)
    model = nn.Sequential(*layers).double()
    model[-1].weight.data *= 60
    model.pretrained_cfg = {"mean": (0.0,) * 3, "std": (1.0,) * 3, "input_size": (3, 32, 32)}
    return model


def orders(model, images, **options):
    return [e.order.tolist() for e in sr.explain(model, images, **{"search": "draft"} | options)]


def test_borders_and_gradients_by_hand():
    weight = torch.tensor([[1.0, 2, 3], [4, 5, 6]])
    regions, image = torch.tensor([[[0, 0, 1], [2, 3, 1]]]), torch.full((1, 3, 2, 3), 3.0)
    with inference(toys.Linear(weight), "float32") as net:
        views = Views(net, image, torch.tensor([0]), regions, 1.0)
        gradients = stale.mask_gradients(views, torch.tensor([0]), torch.full((1, 4), 0.5))
    assert gradients.tolist() == [[2 * 3, 2 * 9, 2 * 4, 2 * 5]]  # (pixel - fill) x the region's weights
    assert stale.borders(views)[0].triu(1).nonzero().tolist() == [[0, 1], [0, 2], [0, 3], [1, 3], [2, 3]]


@pytest.mark.parametrize("gradients", [True, False])
def test_the_order_is_the_plain_twins(gradients):
    model, images = convolutional(), toys.pictures(2, (28, 28), dtype=torch.float64)
    found = sr.explain(model if gradients else BlackBox(model), images, search="draft", grid=7)
    for image, e in zip(images, found, strict=True):
        assert e.order.tolist() == reference.stale_search(model, image, toys.grid(7, 28), e.target, gradients)


def test_a_model_with_attention_runs_the_longer_shortlists():
    model, image = convolutional(), toys.pictures(1, (28, 28), dtype=torch.float64)[0]
    model.append(type("WindowAttention", (nn.Identity,), {})())
    e, twin = sr.explain(model, image, grid=7), partial(reference.stale_search, model, image, toys.grid(7, 28))
    assert e.order.tolist() == twin(e.target, True, attention=True) != twin(e.target, True)


@pytest.mark.parametrize("weights", [(1, 1, 1), (1, 0, 0), (0, 1, 0), (0, 0, 1)])
def test_the_curves_are_real_and_with_everything_run_it_is_the_exact_search(monkeypatch, weights):
    model, images = convolutional(), toys.pictures(2, dtype=torch.float64)
    options = {"weights": weights, "regions": torch.stack([blobs(0, 2), blobs(1, 9)])}
    for image, e in zip(images, sr.explain(model, images, search="draft", **options), strict=True):
        subsets = [e.order[:n].tolist() for n in range(len(e.order) + 1)]
        with torch.no_grad():
            _, kept, removed = reference.psi(model, image, torch.from_numpy(e.regions), subsets, e.target)
        np.testing.assert_allclose([e.path.kept, e.path.removed], [kept, removed], atol=1e-9)
    monkeypatch.setattr(stale, "WIDTHS", [[49, 49]] * 4)
    monkeypatch.setattr(scores.ScoreWeights, "looking_ahead", scores.ScoreWeights.of_views)
    assert orders(model, images, **options) == orders(model, images, search="exact", **options)


def test_a_black_box_is_nearly_as_good_as_greedy_with_far_fewer_passes():
    images, found = toys.pictures(3, (28, 28)), {}
    for search in ("exact", "draft"):
        box = BlackBox(convolutional())
        explanations = sr.explain(box, images, grid=7, search=search)
        found[search] = np.mean([e.insertion - e.deletion for e in explanations]), box.passes
    assert found["draft"][0] > 0.9 * found["exact"][0] > 0.3
    assert found["draft"][1] < found["exact"][1] / 3


def test_a_model_that_refuses_gradients_is_a_black_box():
    model, images = convolutional(), toys.pictures(1)
    assert orders(BlackBox(model, lambda x: torch.from_numpy(x.numpy())), images) == orders(BlackBox(model), images)


def test_batches_chunks_early_stop_and_grad_modes_change_nothing():
    model, images = convolutional(), toys.pictures(3)
    whole = orders(model, images)
    assert all(p.grad is None for p in model.parameters())
    with torch.inference_mode():
        assert [orders(model, image[None].clone(), chunk=1)[0] for image in images] == whole
    short = orders(model, images, early_stop=True)
    assert [order[: len(first)] for order, first in zip(whole, short, strict=True)] == short != whole


def test_flat_images_and_bfloat16_give_a_whole_order_and_smoothing_drafts():
    model, images = toys.resnet(), torch.cat([toys.pictures(1), torch.zeros(1, 3, 32, 32)])
    for order in orders(model, images, precision="bfloat16", fill="mean", grid=3):
        assert sorted(order) == list(range(9))
    e = sr.explain(convolutional(), images[0], smooth=2)
    assert (e.search, e.heatmap.max()) == ("draft", 1)
