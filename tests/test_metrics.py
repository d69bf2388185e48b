import math

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import subreg_lib as sr
from subreg_lib.attribution.dense import correlations
from subreg_lib.attribution.paths import SearchPath, rank_pixels
from subreg_lib.metrics import overlap
from subreg_lib.metrics.boxes import box_mask, box_scores
from subreg_lib.metrics.columns import GROUPS
from subreg_lib.transforms import TRANSFORMS
from tests import toys
from tests.toys import FLOAT32

MOVES = ["flip", "shift", "zoom", "tilt"]


def path(order, kept):
    return SearchPath(np.arange(8)[None], np.array(order), np.array([0, *kept]), np.zeros(len(kept) + 1))


def test_overlap_by_hand():
    paths = path([0, 1], [0.5, 0.7]), path([0, 2, 7], [0.1, 0.2, 0.9])
    selections, quarters = [overlap.selection(p, 0.7) for p in paths], list(map(overlap.first_quarter, paths))
    assert (overlap.iou(*selections), overlap.iou(*quarters)) == (1 / 4, 1 / 3)
    assert overlap.stability(*selections) == 1 / 4 * (1 - 5 / 16)
    assert overlap.chance_iou([*selections, quarters[1]], [*quarters, selections[1]]) == pytest.approx(
        [(1 / 3 + 1 / 4) / 2, (1 / 4 + 1) / 2, (1 / 3 + 1) / 2]
    )


def test_an_unreached_image_selects_everything():
    everything = overlap.selection(path(range(8), [0.1] * 8), 0.7)
    assert (everything.all(), overlap.stability(everything, everything)) == (True, 0)


@pytest.mark.parametrize("value", [0.0, 1.0])
def test_a_uniform_or_empty_map_scores_the_boxs_share(value):
    scores = box_scores(torch.full((8, 10), value), torch.tensor([[1.5, 2, 6.5, 6]]))
    expected = {"pointing_game": 0.25, "epg": 0.25, "base_ch": 0.25, "reverse_ch": 0.75, "zoom_in_ch": 0.25 * 0.75**2}
    assert scores == pytest.approx(expected | {"empty_map": 1 - value})


def test_a_top_region_half_inside_scores_a_half():
    heat = torch.zeros(4, 4)
    heat[:2, :2], heat[3, 3], heat[3, 0] = 1, 0.5, -9
    box = torch.tensor([[1.0, 0, 4, 4]])
    assert box_scores(heat, box)["pointing_game"] == 0.5
    assert box_scores(heat, box, lenient=True)["pointing_game"] == 1
    assert box_scores(heat, box)["epg"] == pytest.approx(2.5 / 4.5)


def test_overlapping_boxes_count_once_and_no_box_is_missing_not_zero():
    assert box_mask(torch.tensor([[0.0, 0, 3, 2], [2, 0, 4, 2]]), (4, 4)).sum() == 8
    scores = box_scores(torch.ones(4, 4), torch.zeros(0, 4))
    assert all(math.isnan(value) for name, value in scores.items() if name != "empty_map")


def test_correlation():
    x = torch.tensor([[[0.0, 0.2], [0.5, 1]]])
    r = correlations(x, torch.cat([1 - x, x**2, torch.ones_like(x)]))[0]
    assert r[:2].tolist() == pytest.approx([-1, np.corrcoef(x.flatten(), x.flatten() ** 2)[0, 1]])
    assert r[2].isnan()


def test_dense_maps_are_cut_hottest_first():
    assert rank_pixels(torch.tensor([[[0.1, 0.9, 0.5], [0.5, 0.0, 0.5]]]), 3).tolist() == [[[2, 0, 0], [1, 2, 1]]]


@pytest.mark.parametrize("regions", ["grid", "slico"])
def test_rows_are_what_whole_searches_give(precise, data, regions):
    settings = {"threshold": 0.2, "regions": regions, "search": "exact"}
    rows = sr.evaluate(precise, data.test, 3, transforms=MOVES, **settings)
    images, labels, boxes = sr.load_batch(precise, data.test.spread(3))
    assert rows.label.tolist() == labels.tolist()
    assert rows.label.nunique() == 3
    for row, image, own in zip(rows.to_dict("records"), images, boxes, strict=True):
        e = sr.explain(precise, image, **settings)
        expected = box_scores(torch.from_numpy(e.heatmap), own) | {"predicted": e.target, "area": e.area}
        expected |= {"insertion": e.insertion, "deletion": e.deletion, "order": " ".join(map(str, e.order))}

        def picked(ids, e=e):
            return np.isin(e.regions, ids)

        def quarter(order):
            return next(mask for n in range(len(order)) if (mask := picked(order[: n + 1])).mean() >= 0.25)

        for name in MOVES:
            cut = TRANSFORMS[name].labels(torch.from_numpy(e.regions))
            moved = sr.explain(
                precise, TRANSFORMS[name](image[None])[0], target=e.target, **settings | {"regions": cut}
            )
            expected[f"{name}_iou"] = overlap.iou(picked(e.selected), picked(moved.selected))
            expected[f"{name}_quarter_iou"] = overlap.iou(quarter(e.order), quarter(moved.order))
            assert " ".join(map(str, moved.order)).startswith(row[f"{name}_order"])
        expected["mean_iou"] = np.mean([expected[f"{name}_iou"] for name in MOVES])
        expected["quarter_iou"] = expected["flip_quarter_iou"]
        assert {name: row[name] for name in expected} == pytest.approx(expected, abs=1e-4)
        assert (row["method"], row["search"], row["precision"]) == ("smdl", "exact", "float64")


def test_a_map_that_never_changes_overlaps_with_other_pictures_as_much_as_with_its_own(baseline, data):
    rows = sr.evaluate(baseline, data.test, 4, method="center", transforms=MOVES, metrics=["overlap", "equivariance"])
    assert rows.mean_chance_iou.tolist() == pytest.approx(rows.mean_quarter_iou.tolist())
    assert rows.tilt_chance_correlation.tolist() == pytest.approx(rows.tilt_correlation.tolist())


def test_chance_overlap_by_hand():
    a, b, c = np.array([[1, 1, 0, 0], [0, 1, 1, 0], [0, 0, 0, 0]], bool)
    assert overlap.chance_iou([a, b, c], [c, a, b]) == pytest.approx([(1 + 1 / 3) / 2, (0 + 1) / 2, 0])


def test_with_an_early_stop_chance_is_that_of_the_selections(baseline, data):
    rows = sr.evaluate(baseline, data.test, 4, transforms=["zoom"], early_stop=True, threshold=1)
    assert rows[["zoom_iou", "zoom_chance_iou", "mean_chance_iou", "unreached"]].eq(1).all(axis=None)


def test_a_copy_that_never_reaches_the_threshold_counts_as_unreached(data):
    weight = torch.zeros(32, 32)
    weight[:, :16] = 1
    model = nn.Sequential(toys.Linear(weight), nn.Linear(2, len(data.classes), bias=False))
    model[1].weight.data = torch.eye(len(data.classes), 2)
    sr.set_preprocessing(model, 32, (0, 0, 0), (1, 1, 1))
    dark = sr.Transform("dark", recolour=torch.zeros_like)
    for transforms, unreached in ((["flip"], 0), (["flip", dark], 1)):
        assert sr.evaluate(model, data.test, 3, transforms=transforms).unreached.tolist() == [unreached] * 3


@pytest.mark.parametrize("method", ["smdl", "gradcam"])
def test_a_metric_group_alone_gives_the_same_columns(precise, data, method):
    everything = sr.evaluate(precise, data.test, 3, method=method, metrics=GROUPS)
    for group in GROUPS:
        alone = sr.evaluate(precise, data.test, 3, method=method, metrics=[group])
        pd.testing.assert_frame_equal(alone, everything[alone.columns], atol=1e-4)


def test_a_searchs_order_as_your_own_map_has_the_searchs_curves(precise, data):
    def by_order(model, images, targets):
        found = sr.explain(model, images, target=targets, search="exact")
        return np.stack([16 - np.argsort(e.order)[e.regions] for e in found])

    search, own = (sr.evaluate(precise, data.test, 3, method=m, threshold=0.2) for m in ("smdl", by_order))
    shared = ["insertion", "deletion", "area", "flip_iou", "quarter_iou"]
    pd.testing.assert_frame_equal(search[shared], own[shared], atol=1e-5)


def test_a_map_that_is_the_image_is_equivariant(baseline, data):
    rows = sr.evaluate(baseline, data.test, 3, method=lambda m, x, t: x[:, 0] + 2, metrics=["boxes", "equivariance"])
    assert (rows[["flip_correlation", "rotate_correlation", "zoom_correlation"]] > 0.999).all(axis=None)
    assert rows.flip_base_ch.tolist() == pytest.approx(rows.base_ch.tolist())
    assert rows.rotate_base_ch.tolist() == pytest.approx(rows.base_ch.tolist())


def test_the_true_class_can_be_explained(start, data):
    model, seen = toys.vit(num_classes=8), []

    def spy(model, images, targets):
        seen.append(targets.tolist())
        return images[:, 0]

    for target in ("predicted", "true"):
        rows = sr.evaluate(model, data.test, 8, method=spy, metrics=["boxes"], target=target)
    assert seen == [rows.predicted.tolist(), rows.label.tolist()]
    assert seen[0] != seen[1]


def test_evaluate_refuses_what_it_cannot_score(start, baseline, data):
    with pytest.raises(ValueError, match="1000 outputs do not cover the data's 8 classes"):
        sr.evaluate(start, data.test)
    with pytest.raises(ValueError, match=r"data\.test, not a Dataset"):
        sr.evaluate(baseline, data)
    with pytest.raises(ValueError, match="limit must be at least 1"):
        sr.evaluate(baseline, data.test, limit=0)
    with pytest.raises(ValueError, match="Unknown metric group 'iou'"):
        sr.evaluate(baseline, data.test, metrics=["iou"])


def test_deit_gradcam_content_heatmap_on_imagenet_is_pytorch_grad_cams():
    test = sr.load_dataset("imagenet1k", toys.samples("imagenet_val200")).test
    model = sr.load_model("deit_tiny_patch16_224.fb_in1k")
    rows = sr.evaluate(model, test, method="gradcam", metrics=["boxes"], **FLOAT32)
    assert rows.base_ch.mean() == pytest.approx(0.806, abs=0.02)
    assert 0.65 < rows.correct.mean() < 0.8  # the labels of a 200-image subset keep their meaning
