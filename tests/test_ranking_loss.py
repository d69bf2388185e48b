import numpy as np
import pytest
import torch

import subreg_lib as sr
from tests import reference, toys
from tests.toys import OPEN_GATE


@pytest.fixture
def case():
    model, images = toys.vit().double(), toys.pictures(5, dtype=torch.float64)
    labels = toys.predictions(model, images)
    labels[1] = (labels[1] + 1) % 5  # one is misclassified
    return model, images, labels


@pytest.mark.parametrize(
    "settings",
    [
        OPEN_GATE,
        {"min_confidence": 0.6, "threshold": 0.5, "max_area": 0.5},
        OPEN_GATE | {"weights": (0, 0, 1)},
        OPEN_GATE | {"weights": (0, 1, 0)},
        OPEN_GATE | {"weights": (2, 0, 0.5), "margin": 0.2},
    ],
)
def test_value_and_gradient_are_the_transcriptions(case, settings):
    model, images, labels = case
    expected = reference.ranking_loss(model, images, toys.grid(4).expand(5, -1, -1), labels, **settings)
    subr = sr.SubmodularRankingLoss(**settings)
    actual = subr(model, images, labels)
    assert 0 < subr.stats["passed"] < 1
    assert actual.item() == pytest.approx(expected.item(), rel=1e-10)
    torch.testing.assert_close(
        toys.gradient(3 * actual, model), toys.gradient(3 * expected, model), rtol=1e-8, atol=1e-11
    )


def test_the_label_map_is_flipped_with_the_image(case):
    model, images, labels = case
    rng = np.random.default_rng(0)
    regions = torch.from_numpy(np.stack([rng.integers(n, size=(8, 8)).repeat(4, 0).repeat(4, 1) for n in range(4, 9)]))
    expected = reference.ranking_loss(model, images, regions, labels, **OPEN_GATE)
    actual = sr.SubmodularRankingLoss(regions=regions, **OPEN_GATE)(model, images, labels)
    assert actual.item() == pytest.approx(expected.item(), rel=1e-10)
    torch.testing.assert_close(toys.gradient(actual, model), toys.gradient(expected, model))


def test_sampled_pairs_are_unbiased_in_value_and_gradient(monkeypatch):
    """Averaging over every possible draw gives the exact loss, with no statistical slack."""
    model = toys.Linear(torch.linspace(0.8, 1.6, 9, dtype=torch.float64).view(3, 3), bias=-3)
    images, labels = torch.ones(1, 1, 3, 3, dtype=torch.float64), torch.tensor([0])
    settings = {"fill": 0.0, "margin": 0.02}
    exact = sr.SubmodularRankingLoss(**settings)(model, images, labels)
    count = 8 + 7 + 6  # it takes the three heaviest of the nine pixels to reach 0.7
    draws = []
    for shift in range(count):  # each pair falls in the same number of these windows
        monkeypatch.setattr(torch, "randperm", lambda n, generator, shift=shift: torch.arange(n).roll(shift))
        draws.append(sr.SubmodularRankingLoss(pairs=3, **settings)(model, images, labels))
    assert torch.stack(draws).std() > 1e-3
    mean = torch.stack(draws).mean()
    assert mean.item() == pytest.approx(exact.item(), rel=1e-10)
    torch.testing.assert_close(toys.gradient(mean, model), toys.gradient(exact, model))


@torch.no_grad()
def test_real_draws_differ_and_centre_on_the_exact_loss(case):
    settings = OPEN_GATE | {"grid": 2, "margin": 0.3}
    exact = sr.SubmodularRankingLoss(**settings)(*case)
    torch.manual_seed(0)
    draws = torch.stack([sr.SubmodularRankingLoss(pairs=1, **settings)(*case) for _ in range(150)])
    assert draws.std() > 0
    assert (draws.mean() - exact).abs() < 3 * draws.std() / 150**0.5


def test_chunks_change_nothing_and_bound_what_the_model_sees(case):
    model, images, labels = case
    seen, results = [], []
    model.register_forward_hook(lambda module, inputs, output: seen.append(len(output)))
    for chunk in (1, 7, 256):
        seen.clear()
        loss = sr.SubmodularRankingLoss(chunk=chunk, **OPEN_GATE)(model, images[2:], labels[2:])
        results.append((loss.detach(), toys.gradient(loss, model), sr.explain(model, images[0], chunk=chunk).order))
        assert max(seen) <= chunk
    for other in results[1:]:
        torch.testing.assert_close(other, results[0])


def test_no_sample_passing_gives_zero_and_says_so(case):
    model, images, labels = case
    subr = sr.SubmodularRankingLoss(min_confidence=1.0)
    loss = subr(model, images, labels)
    loss.backward()
    assert loss.item() == 0
    assert subr.stats == {"correct": 0.8, "confident": 0, "passed": 0}
    assert all(not p.grad.any() for p in model.parameters())


def test_views_run_in_eval_mode_and_the_mode_comes_back():
    model, images = toys.vit(drop_path_rate=0.5, drop_rate=0.5), toys.pictures(3)
    labels, subr = toys.predictions(model, images), sr.SubmodularRankingLoss(**OPEN_GATE)
    expected = toys.gradient(subr(model, images, labels), model)
    model.train().blocks[0].eval()
    with torch.autocast("cpu", torch.bfloat16):  # the caller's autocast does not reach in either
        model(images)
        loss = subr(model, images, labels)
    assert (model.training, model.blocks[0].training, model.blocks[1].training) == (True, False, True)
    assert torch.equal(toys.gradient(loss, model), expected)


@pytest.mark.parametrize("hooked", [False, True])
def test_bfloat16_gradients_point_the_same_way(hooked):
    model, images = toys.vit(), toys.pictures(6)
    if hooked:  # takes the autocast route
        model.register_forward_hook(lambda *_: None)
    labels = toys.predictions(model, images)
    exact, fast = (
        toys.gradient(sr.SubmodularRankingLoss(precision=p, grid=2, **OPEN_GATE)(model, images, labels), model)
        for p in ("float32", "bfloat16")
    )
    assert fast.dtype == torch.float32
    assert torch.cosine_similarity(exact, fast, 0) > 0.9


def test_any_module_works_given_a_fill():
    model, images = toys.Linear(torch.arange(16.0).view(4, 4) / 10), torch.ones(2, 1, 4, 4)
    labels = torch.zeros(2, dtype=torch.long)
    with pytest.raises(ValueError, match="set_preprocessing"):
        sr.SubmodularRankingLoss()(model, images, labels)
    sr.SubmodularRankingLoss(fill=0.0)(model, images, labels).backward()
    # The original picks the heaviest pixel, bottom right, which the mirror moves to the bottom left.
    assert model.weight.grad[3, 0] < 0 < model.weight.grad[3, 3]


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("make", [sr.MirrorConsistencyLoss, lambda: sr.SubmodularRankingLoss(**toys.OPEN_GATE)])
def test_inference_mode_and_gradient_checkpointing_give_the_same_value(make, checkpointing):
    model, images = toys.vit().double(), toys.pictures(3, dtype=torch.float64)
    labels = toys.predictions(model, images)
    torch.manual_seed(0)
    expected = make()(model, images, labels)
    gradient = toys.gradient(expected, model)
    model.set_grad_checkpointing(checkpointing)
    torch.manual_seed(0)
    torch.testing.assert_close(toys.gradient(make()(model.train(), images, labels), model), gradient)
    torch.manual_seed(0)
    with torch.inference_mode():
        assert make()(model, images.clone(), labels.clone()).item() == pytest.approx(expected.item())


def test_several_transforms_give_the_mean_of_their_losses():
    model, images = toys.vit().double(), toys.pictures(3, dtype=torch.float64)
    losses = [
        sr.SubmodularRankingLoss(transforms=names, **toys.OPEN_GATE)(model, images, toys.predictions(model, images))
        for names in (["flip"], ["zoom"], ["flip", "zoom"])
    ]
    assert losses[0] != losses[1]
    assert losses[2].item() == pytest.approx((losses[0] + losses[1]).item() / 2)
