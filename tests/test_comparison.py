import numpy as np
import pandas as pd
import pytest
from scipy import stats

import subreg_lib as sr
from subreg_lib.comparison import mean_and_interval


def test_intervals_are_over_images_with_seeds_averaged_first():
    scores = pd.DataFrame({"image": list("abcdeabcf"), "x": [0, 1, 2, 4, 5, 2, 3, 4, np.nan]})
    assert mean_and_interval(scores, "x") == pytest.approx((3, 2.776445 * (2.5 / 5) ** 0.5))


def test_intervals_widen_when_seeds_disagree():
    # Images 0..4, and seeds that shift them all by -1, 0, 1: variances of the mean 2.5 / 5 and 1 / 3.
    scores = pd.DataFrame([{"image": i, "seed": s, "x": i + s} for i in range(5) for s in (-1, 0, 1)])
    freedom = (1 / 2 + 1 / 3) ** 2 / (1 / 4 / 4 + 1 / 9 / 2)
    assert mean_and_interval(scores, "x") == pytest.approx((2, (5 / 6) ** 0.5 * stats.t.ppf(0.975, freedom)))


def test_intervals_cover_the_truth_when_images_and_seeds_are_both_random():
    rng, keys = np.random.default_rng(0), pd.DataFrame({"image": np.repeat(range(30), 3), "seed": [0, 1, 2] * 30})
    draws = (rng.normal(size=(30, 1)) + 0.3 * rng.normal(size=3) + rng.normal(size=(30, 3)) for _ in range(200))
    found = [mean_and_interval(keys.assign(x=x.ravel()), "x") for x in draws]
    assert 0.9 <= np.mean([abs(mean) < half for mean, half in found]) <= 0.99


def rows_of(values, **more):
    return pd.DataFrame({"image": [f"{n}.png" for n in range(len(values))], "area": values, **more})


def test_compare_gives_the_paired_t_interval_on_the_shared_images():
    before, after = np.random.default_rng(0).random((2, 12))
    table = sr.compare({"before": rows_of(before), "after": rows_of(after)[:10][::-1]}).loc["area"]
    low, high = stats.ttest_rel(after[:10], before[:10]).confidence_interval()
    assert table.loc["after", ["change", "change_ci95"]].tolist() == pytest.approx([(low + high) / 2, (high - low) / 2])
    assert (table["mean"].before, table.images.tolist()) == (pytest.approx(before[:10].mean()), [10, 10])
    assert np.isnan(table.change.before)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (rows_of([1.0]).assign(image="other.png"), "no image in common"),
        (pd.concat([rows_of([1.0])] * 2), "has an image twice"),
        (0.5, "takes results of sr.evaluate"),
    ],
)
def test_compare_refuses_what_cannot_be_paired(other, message):
    with pytest.raises(ValueError, match=message):
        sr.compare({"control": rows_of([0.0]), "other": other})
