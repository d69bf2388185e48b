import math

import numpy as np
import pytest
import torch

import subreg_lib as sr
from subreg_lib.attribution.paths import SearchPath
from subreg_lib.attribution.regions import label_maps
from subreg_lib.attribution.scores import confidence
from subreg_lib.attribution.search import Search, greedy_search
from subreg_lib.attribution.views import Views
from subreg_lib.models import runtime, vit
from subreg_lib.models.runtime import inference
from tests import reference, toys
from tests.toys import FLOAT32


def assert_matches_reference(model, images, weights=(1, 1, 1), **options):
    model, images = model.double(), images.double()  # in float32, a near tie could go either way
    for image, e in zip(images, sr.explain(model, images, search="exact", weights=weights, **options), strict=True):
        order, kept, removed = reference.search(model, image, torch.from_numpy(e.regions), e.target, weights)
        assert e.order.tolist() == order
        assert e.path.kept[1:] == pytest.approx(kept, abs=1e-5)
        assert e.path.removed[1:] == pytest.approx(removed, abs=1e-5)


@pytest.mark.parametrize("variant", toys.VARIANTS)
def test_order_is_the_transcriptions(variant):
    model = toys.vit(variant)
    assert_matches_reference(model, toys.pictures(2, model.patch_embed.img_size))


@pytest.mark.parametrize("weights", [(1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 0), (0, 1, 1), (1, 0, 1), (2, 0.5, 0.1)])
def test_order_for_any_weights(weights):
    assert_matches_reference(toys.vit(), toys.pictures(2), weights)


@pytest.mark.parametrize("seed", range(4))
def test_order_for_random_label_maps_of_unequal_count(seed):
    rng = np.random.default_rng(seed)
    regions = np.stack([7 * rng.integers(-2, count, (8, 8)).repeat(4, 0).repeat(4, 1) for count in (1, 5, 9)])
    assert_matches_reference(toys.vit(seed=seed), toys.pictures(3, seed=seed), regions=regions)


def test_order_for_superpixels_an_uneven_grid_and_a_cnn():
    smooth = torch.nn.functional.interpolate(toys.pictures(2, (4, 4)), size=32, mode="bicubic")
    assert_matches_reference(toys.vit(), smooth, regions="slico")
    assert_matches_reference(toys.vit(), smooth, grid=3)
    assert_matches_reference(toys.resnet(), 30 * smooth[:1], grid=2)


def test_default_grids():
    for size, side in ((224, 7), (128, 4), (384, 7), (32, 4)):
        regions = label_maps(None, torch.zeros(1, 3, size, size), "grid")[0]
        assert regions.max() + 1 == side**2
        assert torch.equal(regions.flip(1) % side, side - 1 - regions % side)


def test_a_linear_model_with_unequal_regions_and_a_black_object_has_the_closed_form_curves():
    regions = np.array([[0, 1, 2, 2], [2, 2, 2, 2]])
    model = toys.Linear(torch.tensor([[1.0, 2, 0, 0], [0, 0, 0, 0]]), bias=-1)
    image = torch.tensor([[[1.0, 1, 0, 0], [0, 0, 0, 0]]])  # region 2 already looks hidden
    e = sr.explain(model, image, regions=regions, fill=0.0, search="exact", **FLOAT32)

    def p(logit):
        return 1 / (1 + math.exp(-logit))

    assert (e.order.tolist(), e.selected.tolist(), e.area) == ([1, 0, 2], [1], 1 / 8)
    assert e.insertion == pytest.approx((p(-1) + p(1)) / 16 + (p(1) + p(2)) / 16 + p(2) * 6 / 8)
    assert e.deletion == pytest.approx((p(2) + p(0)) / 16 + (p(0) + p(-1)) / 16 + p(-1) * 6 / 8)


def test_heat_map_by_hand():
    # u = kept + 1 - removed = 0.1, 0.9, 1.5, 1.3, 1.9: of a whole gain of 1.8, what is missing is 1.8, 1, 0.4, 0.4.
    kept, removed = np.array([0, 0.5, 0.8, 0.6, 0.9]), np.array([0.9, 0.6, 0.3, 0.3, 0])
    path = SearchPath(np.array([[0, 1, 2, 3]]), np.array([2, 0, 3, 1]), kept, removed)
    assert path.heatmap()[0] == pytest.approx([1 / 1.8, 0.4 / 1.8, 1, 0.4 / 1.8])
    assert (path.stop(0.7), path.stop(0.95), path.reaches(0.95)) == (2, 4, False)
    short = SearchPath(path.regions, path.order[:2], kept[:3], removed[:3])  # it needs no whole order
    assert short.heatmap()[0] == pytest.approx([1 / 1.8, 0, 1, 0])


@pytest.mark.parametrize("early_stop", [False, True])
@pytest.mark.parametrize(("noise", "share"), [(0, 1), (0.001, 0.95)])
def test_a_model_that_reads_one_cell_has_its_heat_on_that_cell(noise, share, early_stop):
    weight = noise * torch.randn(8, 8, generator=torch.Generator().manual_seed(0))
    weight[2:4, 4:6] = 3
    e = sr.explain(toys.Linear(weight, bias=-6), torch.ones(1, 8, 8), fill=0.0, early_stop=early_stop, **FLOAT32)
    assert (e.heatmap[2:4, 4:6] == 1).all()
    assert 4 / e.heatmap.sum() >= share


def test_a_class_that_was_not_predicted_has_its_heat_on_its_own_evidence():
    weight = torch.tensor([[2.0, 1.0], [0.0, -9.0]])
    e = sr.explain(toys.Linear(weight, bias=-2), torch.ones(1, 2, 2), target=0, fill=0.0, **FLOAT32)
    assert e.heatmap[0, 0] == 1 > e.heatmap[0, 1] > 0.2
    assert not e.heatmap[1].any()


def test_ties_go_to_the_lowest_index_and_a_flat_path_has_no_heat():
    e = sr.explain(toys.Linear(torch.zeros(8, 8)), torch.ones(1, 8, 8), fill=0.0)
    assert e.order.tolist() == list(range(16))
    assert e.area == 1
    assert not e.heatmap.any()


def test_confidence_is_equation_2_and_cannot_overflow():
    logits = torch.tensor([[0.0, math.log(3)], [100, -100], [-100, -100]])
    assert confidence(logits).tolist() == pytest.approx([1 - 2 / 6, 1, 0])


@pytest.mark.parametrize("seed", range(3))
def test_early_stop_and_area_abort_are_prefixes_of_the_whole_order(seed):
    model, images = toys.vit(seed=seed).double(), toys.pictures(6, seed=seed).double()
    with inference(model) as net:
        views = Views(net, images, toys.predictions(model, images), toys.grid(4).expand(6, -1, -1), "black")
        whole, early = greedy_search(views, Search()), Search(threshold=0.5, early_stop=True)
        for full, short in zip(whole, greedy_search(views, early), strict=True):
            assert short.order.tolist() == full.order[: full.stop(0.5)].tolist()
        for full, short in zip(whole, greedy_search(views, early, min_area=0.25), strict=True):
            assert len(short.order) == max(4, full.stop(0.5))
        for full, short in zip(whole, greedy_search(views, early, max_area=0.25), strict=True):
            assert len(short.order) == min(3, full.stop(0.5))


def test_explain_drafts_unless_told_otherwise_and_evaluate_does_not(baseline, data):
    ways = [{}, {"search": "exact"}, {"search": Search()}, {"config": sr.Config()}]
    assert [sr.explain(baseline, data.test[0].picture, grid=2, **way).search for way in ways] == ["draft"] + [
        "exact"
    ] * 3
    assert sr.evaluate(baseline, data.test, 1, grid=2).search[0] == "exact"


def test_explain_can_stop_early():
    model, image = toys.vit().double(), toys.pictures(1)[0]
    whole, short = (sr.explain(model, image, threshold=0.3, early_stop=flag) for flag in (False, True))
    assert short.order.tolist() == short.selected.tolist() == whole.selected.tolist()
    assert (short.insertion, short.deletion) == (None, None)
    assert (short.heatmap.max(), (short.heatmap > 0).mean()) == (1, short.area)


def test_the_settings_are_one_value_or_keywords_or_a_config():
    model, image = toys.vit().double(), toys.pictures(1)[0]
    ways = [
        {"search": "draft", "grid": 2, "threshold": 0.3},
        {"search": Search("draft", grid=2, threshold=0.3)},
        {"search": Search("draft", grid=2), "threshold": 0.3},
        {"config": sr.Config(test_search="draft", grid=3, threshold=0.3), "grid": 2},
    ]
    for e in (sr.explain(model, image, **way) for way in ways):
        assert (e.search, len(e.order), e.threshold) == ("draft", 4, 0.3)
    with pytest.raises(AttributeError):
        Search().grid = 3


def test_views_that_cannot_matter_are_not_run():
    model, image, seen = toys.vit(), toys.pictures(1)[0], []
    model.register_forward_hook(lambda module, inputs, output: seen.append(len(output)))
    candidates, fixed = 16 * 17 // 2, 3  # the prediction, the blank and the whole image
    for weights in ((1, 1, 0), (0, 0, 1)):
        seen.clear()
        sr.explain(model, image, search="exact", weights=weights)
        assert sum(seen) == candidates + 16 + fixed


def test_a_candidate_that_cannot_win_gets_no_removed_view():
    # Showing pixel 3 makes the class and hiding it destroys it, so at the first step nothing else can catch up.
    model, seen = toys.Linear(torch.tensor([[0.0, 0], [0, 20]]), bias=-10), []
    model.register_forward_hook(lambda module, inputs, output: seen.append(len(output)))
    sr.explain(model, torch.ones(1, 2, 2), target=0, fill=0.0, search="exact", early_stop=True, **FLOAT32)
    assert seen[-3:] == [4, 1, 1]  # the last is the whole image, where the Deletion curve starts


@pytest.mark.parametrize("cfg", [((0.5,) * 3, (0.5,) * 3), ((0.1, 0.2, 0.3), (0.2, 0.25, 0.5))])
def test_hidden_pixels_use_the_checkpoints_own_statistics(cfg):
    model, seen = toys.vit(), []
    sr.set_preprocessing(model, 32, *cfg)
    model.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0]))
    sr.explain(model, np.full((40, 40, 3), 255, np.uint8), target=0, **FLOAT32)
    mean, std = map(torch.tensor, cfg)
    assert torch.allclose(seen[0][0, :, 5, 5], -mean / std)
    assert torch.allclose(seen[-1][0, :, 5, 5], (1 - mean) / std)


@pytest.mark.parametrize("make", [toys.vit, toys.resnet])
def test_bfloat16_is_close_and_leaves_the_model_alone(make):
    model, image = make(), toys.pictures(1)[0]
    exact, fast = (sr.explain(model, image, target=0, grid=2, precision=p) for p in ("float32", "bfloat16"))
    assert (exact.precision, fast.precision) == ("float32", "bfloat16")
    assert (fast.path.kept != exact.path.kept).any()
    assert fast.path.kept[-1] == pytest.approx(exact.path.kept[-1], abs=0.03)
    assert next(model.parameters()).dtype == torch.float32


@pytest.mark.parametrize("native", [False, True])
def test_auto_takes_bfloat16_only_where_it_is_native(monkeypatch, native):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    assert runtime.resolve_precision(toys.vit(), "auto") == ("bfloat16" if native else "float32")
    assert runtime.resolve_precision(toys.vit().double(), "auto") == "float64"


@pytest.mark.parametrize("masked", [False, True])
def test_unfused_bfloat16_attention_is_attention(masked):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(2, 3, n, 8, generator=generator).bfloat16() for n in (5, 7, 7))
    mask = torch.ones(2, 1, 5, 7).tril(1).log().bfloat16() if masked else None
    expected = torch.nn.functional.scaled_dot_product_attention(
        q.float(), k.float(), v.float(), mask.float() if masked else None
    )
    torch.testing.assert_close(vit.attend(q, k, v, mask).float(), expected, atol=0.03, rtol=0)
