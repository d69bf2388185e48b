"""Smoothed maps, and AttnLRP."""

import numpy as np
import pytest
import torch

import subreg_lib as sr
from subreg_lib.attribution.draft import Draft
from subreg_lib.attribution.relevance import attnlrp
from subreg_lib.attribution.smoothing import rough_search
from subreg_lib.attribution.views import Views
from subreg_lib.models.runtime import inference
from tests import reference, toys


@pytest.mark.parametrize("gamma", [0, 0.05, 1])
def test_attnlrp_is_the_papers_rules_applied_layer_by_layer(gamma):
    model, images = toys.vit().double(), toys.pictures(2, dtype=torch.float64)
    for parameter in model.parameters():  # biases and norms too
        parameter.data += 0.1 * torch.randn_like(parameter)
    with inference(model) as net:
        maps, logits = attnlrp(net, images, torch.tensor([1, 3]), gamma)
    expected = [reference.attnlrp(model, image, target, gamma) for image, target in zip(images, (1, 3), strict=True)]
    assert maps.any()
    torch.testing.assert_close(maps.flatten(1), torch.stack(expected).relu(), atol=1e-6, rtol=1e-5)
    torch.testing.assert_close(logits, model(images))


def spot(x=20, y=12):
    rows, columns = torch.arange(32.0)[:, None], torch.arange(32.0)
    return (-((rows - y) ** 2 + (columns - x) ** 2) / 18).exp().expand(3, -1, -1)


def test_a_map_that_follows_its_image_is_left_as_it_is():
    e = sr.explain(toys.vit(), spot() - 0.3, method=lambda model, x, targets: x[:, 0] + 0.3, smooth=8)
    np.testing.assert_allclose(e.heatmap, spot()[0], atol=0.04)
    assert e.agreement > 0.99


@pytest.mark.parametrize("mirrorable", [False, True])
def test_copies_are_flipped_only_where_that_keeps_the_class(mirrorable):
    weight, seen = torch.ones(32, 32), []
    weight[:, :16] = 1 if mirrorable else -1

    def spy(model, images, targets):
        seen.extend(images[:, 0].sum(1).argmax(1).tolist())
        return images[:, 0]

    sr.explain(toys.Linear(weight), spot(x=26), method=spy, smooth=4, **toys.FLOAT32)
    assert [column < 16 for column in seen] == [False, mirrorable] * 2


@pytest.mark.parametrize("search", ["exact", None])
def test_a_smoothed_search_finds_an_object_between_the_cells(search):
    model = toys.Linear(spot(16, 8)[0], bias=-6) if search else toys.vit().double()
    image, options = spot(16, 8) - 0.01, {"search": search, "fill": 0.0, **toys.FLOAT32} if search else {}
    e, again = (sr.explain(model, [image] * n, smooth=8, **options)[-1] for n in (1, 2))
    np.testing.assert_allclose(e.heatmap, again.heatmap, atol=1e-5)  # the same each time, and in any batch
    assert (e.search, e.path, e.heatmap.max(), -1 <= e.agreement <= 1) == (search or "draft", None, 1, True)
    if search:
        y, x = np.unravel_index(e.heatmap.argmax(), (32, 32))
        assert (abs(y - 8) <= 3, abs(x - 16) <= 3) == (True, True)


def test_a_rough_search_measures_each_round_and_stops_in_time():
    model, images, regions = toys.vit(img_size=64).double(), toys.pictures(3, (64, 64)).double(), toys.grid(8, 64)
    targets = toys.predictions(model, images)
    with inference(model) as net:
        views = Views(net, images, targets, regions.expand(3, -1, -1), "black")
        paths = rough_search(Draft.of(views), sr.Search("draft"))
    for image, target, path in zip(images, targets.tolist(), paths, strict=True):
        rounds = [path.order[:n].tolist() for n in range(0, len(path.order) + 1, 4)]
        with torch.no_grad():
            _, kept, removed = reference.psi(model, image, regions, rounds, target)
        np.testing.assert_allclose([path.kept[::4], path.removed[::4]], [kept, removed], atol=1e-6)
        assert len(set(path.order)) == len(path.order) <= 32
        assert kept[-1] > kept[0]
        assert (kept[1:-1] < 0.85).all()


def test_evaluate_smooths_and_compares_maps_at_the_searchs_granularity(precise, data):
    rows = sr.evaluate(precise, data.test, 2, smooth=2, metrics=["faithfulness"])
    assert rows.search.tolist() == ["draft"] * 2
    assert rows.insertion.between(0, 1).all()

    def order_with_ripples(model, images, targets):
        found = sr.explain(model, images, target=targets, search="exact")
        ranks = np.stack([16 - np.argsort(e.order)[e.regions] for e in found])
        return torch.from_numpy(ranks) + 20 * (torch.arange(32) % 2)

    search, own = (
        sr.evaluate(precise, data.test, 2, method=method, metrics=["faithfulness"], by_region=True)
        for method in ("smdl", order_with_ripples)
    )
    assert own.insertion.tolist() == pytest.approx(search.insertion.tolist(), abs=1e-9)


def test_early_stop_means_nothing_to_a_smoothed_search(precise, data):
    plain, stopped = (sr.evaluate(precise, data.test, 1, smooth=2, early_stop=stop, cache=False) for stop in (0, 1))
    assert stopped.equals(plain)
    assert stopped.search[0] == "draft"


@pytest.mark.parametrize(
    "options", [{"smooth": 1}, {"smooth": 10**6}, {"smooth": 2.5}, {"smooth": 2, "regions": toys.grid(4)}]
)
def test_bad_smoothing_is_refused(options):
    with pytest.raises(ValueError, match="smooth"):
        sr.explain(toys.vit(), toys.pictures(1), **options)
