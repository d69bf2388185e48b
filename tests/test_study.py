import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import subreg_lib as sr
from subreg_lib.config import PROFILES
from subreg_lib.study import Results, Study, cli, open_study, plots, tables
from subreg_lib.study.results import read_csv, read_examples, write_csv, write_examples
from subreg_lib.study.table import Table, mean_and_interval
from tests import toys


@pytest.fixture(autouse=True)
def _own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("SUBREG_HOME", str(tmp_path / "home"))


def test_intervals_are_over_images_with_seeds_averaged_first():
    scores = pd.DataFrame({"image": list("abcdeabcf"), "x": [0, 1, 2, 4, 5, 2, 3, 4, np.nan]})
    assert mean_and_interval(scores, "x") == pytest.approx((3, 2.776445 * (2.5 / 5) ** 0.5))


def test_a_table_holds_the_stored_means_beside_the_papers():
    study = Study("smoke")
    rows = study.score(run := study.train("baseline"))
    table = tables.build("a_table1", Results.of("smoke"))
    ours = table.ours.loc["Baseline"]
    assert (ours.Images, ours.Accuracy) == (4, study.accuracy(run))
    assert (ours.Insertion, ours.Stability) == pytest.approx((rows.insertion.mean(), rows.stability.mean()), abs=1e-4)
    assert table.frame.Source.tolist() == ["this code"] + ["paper A"] * 8
    assert tables.build("a_table3", study.results) is None


def test_results_of_a_replaced_baseline_are_left_out():
    study = Study("smoke")
    study.search_scores(study.train("continued"))
    assert len(study.results.scores(study.config.model, "continued", "smdl")) == 4
    study.search_scores(study.train("baseline"))
    study.train("baseline", epochs=1)
    assert study.results.stale() == ["vit_tiny_patch16_224/seed0/continued"]
    assert tables.build("a_table1", study.results) is None


def test_results_scored_on_another_grid_are_not_mixed_in():
    coarse, fine = Study("smoke", grid=2), Study("smoke")
    coarse.search_scores(coarse.train("continued"))
    fine.search_scores(fine.train("baseline"))
    assert fine.table("a_table1").ours.index.tolist() == ["Baseline"]


def test_users_text_stays_text(tmp_path):
    text = r"=cmd|'a_b' & $x$ <b> \input"
    table = Table(
        "t", "Title", pd.DataFrame({"Source": ["this code"], "Model": [text], "Method": ["m"], "X": [-0.5]}), ""
    )
    assert r"=cmd\|'a\_b' \& \$x\$ \<b\> \\input" in table.markdown()
    assert r"=cmd$|$'a\_b' \& \$x\$ $<$b$>$ \textbackslash{}input & m & -0.500 \\" in table.latex()
    assert f",'{text},m,-0.5" in table.write(tmp_path)[0].read_text()
    frame = pd.DataFrame({"image": [text, "'quoted", "NA", "007"], "x": [1.0, np.nan, 3, 4]})
    write_csv(frame, tmp_path / "rows.csv")
    pd.testing.assert_frame_equal(read_csv(tmp_path / "rows.csv"), frame)


def test_examples_come_back_as_they_were_stored(tmp_path):
    model, image = toys.vit(), toys.pictures(1)[0]
    examples = {"original": [sr.explain(model, image, method=method) for method in ("smdl", "rollout")]}
    write_examples(examples, tmp_path / "examples.npz")
    for before, after in zip(examples["original"], read_examples(tmp_path / "examples.npz")["original"], strict=True):
        assert (repr(after), after.insertion) == (repr(before), before.insertion)
        assert np.array_equal(after.picture, before.picture)
        np.testing.assert_allclose(after.heatmap, before.heatmap, atol=1e-3)


@pytest.mark.parametrize("own_data", [False, True])
def test_publishing_leaves_your_pictures_behind(data, tmp_path, own_data):
    study = Study("smoke", **({"dataset": str(data.train.root)} if own_data else {}))
    run = study.train("baseline")
    study.accuracy(run)
    study.show(plots.mirror_comparison({r"$\oops{$": study.examples(run)}), "pictures")
    study.show(plots.histories({r"$\oops{$": run.history}, ["loss"]), "curves")
    cli.publish("smoke", tmp_path / "checkout")
    published = {path.name for path in (tmp_path / "checkout").rglob("*") if path.is_file()}
    pictures = set() if own_data else {"pictures.jpg", "smdl.npz", "example_boxes.json"}
    assert published == {"run.json", "accuracy.csv", "curves.png"} | pictures


@pytest.mark.parametrize(
    ("seed", "settings", "message"),
    [("0,1,2", {}, "Bad setting seed"), (0, "epochs=3", "must be a mapping"), (0, "{epoch: 3}", "Unknown setting")],
)
def test_text_that_cannot_be_converted_is_refused(seed, settings, message):
    with pytest.raises(ValueError, match=message):
        open_study("smoke", None, None, seed, settings)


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


def test_averaging_over_the_mirror_is_flip_stable_and_trains_nothing():
    study = Study("smoke", precision="float32")
    baseline, averaged = (study.train(name) for name in ("baseline", "averaged"))
    images = study.batch("test", 3).images
    torch.testing.assert_close(averaged.model(images), (baseline.model(images) + baseline.model(images.flip(-1))) / 2)
    assert study.score(averaged).flip_iou.tolist() == [1] * 4
    assert study.table("a_table1").ours.Minutes[averaged.label] == 0


def test_reproduce_adds_a_profiles_further_seeds_and_ablations_keep_to_the_shared_ones(monkeypatch):
    monkeypatch.setitem(PROFILES["smoke"], "repeats", {"seeds": [1], "runs": ["baseline"]})
    first = Study("smoke")
    for name in ("baseline", "weight_100"):
        first.search_scores(first.train(name))
    parameters = {"data_dir": None, "seed": 0, "settings": {}, "processes": "1"}
    cli.reproduce("smoke", [], [first.config.model], parameters, repeat=True)
    assert first.table("a_table1").ours.Seeds.tolist() == [2]
    assert first.table("a_table4").ours.Seeds.tolist() == [1, 1]


def test_the_precision_table_pairs_a_run_with_itself():
    study = Study("smoke")
    run = study.train("continued")
    low, high = (study.at_precision(run, precision) for precision in ("bfloat16", "float32"))
    assert (low.precision[0], high.precision[0]) == ("bfloat16", "float32")
    high.loc[0, "flip_iou"] = low.flip_iou[0] + 0.4
    high.loc[1:, "flip_iou"] = low.flip_iou[1:]
    write_csv(high, run.folder / "smdl_float32.csv")
    row = study.table("precision").ours.loc[run.label]
    assert (row["Flip IoU"], row["Flip IoU moved"]) == pytest.approx((-0.1, 0.25), abs=1e-4)
