import math

import numpy as np
import pandas as pd
import pytest
import torch

import subreg_lib as sr
from subreg_lib import evaluation
from subreg_lib.attribution.paths import Path, rank_pixels
from subreg_lib.metrics.boxes import box_mask, box_scores
from subreg_lib.metrics.equivariance import correlation, rotate, zoom
from subreg_lib.metrics.overlap import overlap_scores
from tests import toys
from tests.toys import FLOAT32


def path(order, kept):
    return Path(np.arange(8)[None], np.array(order), np.array([0, *kept]), np.zeros(len(kept) + 1))


def test_overlap_by_hand():
    # The mirror's picks 7, 5, 0 are the original's 0, 2, 7.
    scores = overlap_scores(path([0, 1], [0.5, 0.7]), path([7, 5, 0], [0.1, 0.2, 0.9]), 0.7)
    expected = {
        "flip_iou": 1 / 4,
        "stability": 1 / 4 * (1 - 5 / 16),
        "quarter_iou": 1 / 3,
        "unreached": 0,
        "area": 1 / 4,
    }
    assert scores == pytest.approx(expected)


def test_an_unreached_image_selects_everything():
    never = path(range(8), [0.1] * 8)
    assert overlap_scores(never, never, 0.7) == {
        "flip_iou": 1,
        "stability": 0,
        "quarter_iou": 0,
        "unreached": 1,
        "area": 1,
    }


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


def test_transforms_and_correlation():
    x = torch.tensor([[[[1.0, 2], [3, 4]]]])
    assert rotate(x).flatten().tolist() == [2, 4, 1, 3]
    assert zoom(torch.arange(5.0).expand(1, 1, 5, 5))[0, 0, 0].tolist() == pytest.approx([0.4, 1.2, 2, 2.8, 3.6])
    assert correlation(x, -2 * x) == pytest.approx(-1)
    assert math.isnan(correlation(x, torch.ones_like(x)))


def test_dense_maps_are_cut_hottest_first():
    assert rank_pixels(torch.tensor([[[0.1, 0.9, 0.5], [0.5, 0.0, 0.5]]]), 3).tolist() == [[[2, 0, 0], [1, 2, 1]]]


@pytest.mark.parametrize("regions", ["grid", "slico"])
def test_rows_are_what_two_whole_searches_give(baseline, data, regions):
    settings = {"threshold": 0.2, "regions": regions, **FLOAT32}
    rows = sr.evaluate(baseline, data.test, 5, **settings)
    images, labels, boxes = sr.load_batch(baseline, data.test.spread(5))
    assert rows.label.tolist() == labels.tolist()
    assert rows.label.nunique() == 5
    for row, image, own in zip(rows.to_dict("records"), images, boxes, strict=True):
        e = sr.explain(baseline, image, **settings)
        mirrored = sr.explain(baseline, image.flip(-1), target=e.target, **settings | {"regions": e.regions[:, ::-1]})
        expected = overlap_scores(e.path, mirrored.path, 0.2) | box_scores(torch.from_numpy(e.heatmap), own)
        expected |= {"insertion": e.insertion, "deletion": e.deletion, "predicted": e.target}
        assert {name: row[name] for name in expected} == pytest.approx(expected, abs=1e-4)
        assert (row["method"], row["search"], row["precision"]) == ("smdl", "exact", "float32")


@pytest.mark.parametrize("method", ["smdl", "gradcam"])
def test_a_metric_group_alone_gives_the_same_columns(baseline, data, method):
    everything = sr.evaluate(baseline, data.test, 3, method=method, metrics=evaluation.METRICS, **FLOAT32)
    for group in evaluation.METRICS:
        alone = sr.evaluate(baseline, data.test, 3, method=method, metrics=[group], **FLOAT32)
        pd.testing.assert_frame_equal(alone, everything[alone.columns], atol=1e-4)


def test_a_searchs_order_as_your_own_map_has_the_searchs_curves(baseline, data):
    def by_order(model, images, targets):
        found = sr.explain(model, images, target=targets, **FLOAT32)
        return np.stack([16 - np.argsort(e.order)[e.regions] for e in found])

    search, own = (sr.evaluate(baseline, data.test, 3, method=m, threshold=0.2, **FLOAT32) for m in ("smdl", by_order))
    shared = ["insertion", "deletion", "area", "flip_iou", "quarter_iou"]
    pd.testing.assert_frame_equal(search[shared], own[shared], atol=1e-5)


def test_a_map_that_is_the_image_is_equivariant(baseline, data):
    rows = sr.evaluate(baseline, data.test, 3, method=lambda m, x, t: x[:, 0] + 2, metrics=["boxes", "equivariance"])
    assert (rows.filter(like="_correlation") > 0.999).all(axis=None)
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


def test_the_cache_is_used_for_the_same_weights_and_settings_only(data, tmp_path, monkeypatch):
    model, calls, compute = toys.vit(num_classes=8), [], evaluation._rows
    monkeypatch.setattr(evaluation, "_rows", lambda *arguments: calls.append(1) or compute(*arguments))

    def run(limit=10, **options):
        calls.clear()
        return sr.evaluate(model, data.test, limit, method="gradcam", cache=tmp_path, **options), len(calls)

    (first, computed), (again, recomputed) = run(), run()
    pd.testing.assert_frame_equal(first, again, check_exact=True)
    assert (computed, recomputed, run(16)[1], run(fill="mean")[1]) == (1, 0, 1, 1)
    model.head.bias.data += 1
    assert run()[1] == 1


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
