"""Stored results, and the tables that are drawn from them."""

import numpy as np
import pandas as pd
import pytest
import torch

import subreg_lib as sr
from notebooks import cli
from subreg_lib.config import PROFILES
from subreg_lib.models.averaging import MirrorAveraged
from subreg_lib.study import Notebook, Results, plots
from subreg_lib.study.results import output_folder, read_rows, write_rows
from subreg_lib.study.run import measure_runs
from subreg_lib.study.summaries import Row, summary
from subreg_lib.study.tables import OURS, Table
from tests import cells, toys

QUICK = {"epochs": 1, "precision": "float32"}


@pytest.fixture(autouse=True)
def _own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("SUBREG_HOME", str(tmp_path / "home"))


def opened(**settings):
    return Notebook("smoke", settings=QUICK | settings)


def ours(table):
    return table.frame[table.frame.Source == OURS].set_index("Method")


def by_hand(run, evaluation="smdl", seed=0, epochs=None, **columns):
    record = {"model": "net", "weights": run, "scored_with": {}, "config": {"epochs": epochs or 1}}
    record |= {"start": "baseline", "start_weights": "baseline"} if epochs else {}
    folder = Results(output_folder("smoke") / "results").open("net", seed, run, record)
    blank = dict.fromkeys(("insertion", "pointing_game", "epg", "deletion", "base_ch", "stability", "area"), 0.5)
    rows = {"image": list("abcde"), "search": "exact", "precision": "float32", "empty_map": 0, "reverse_ch": 0.5}
    write_rows(pd.DataFrame(rows | blank | columns), folder / f"{evaluation}.csv")


def test_a_table_holds_the_stored_means_beside_the_papers_and_a_run_of_your_own(monkeypatch):
    notebook = opened()
    rows = sr.evaluate(notebook.baseline, notebook.data.test, 4)
    notebook.store("baseline", notebook.baseline, smdl=rows)
    mine = sr.train(notebook.baseline, notebook.data, lambda model, x, y: model(x).square().mean(), notebook.config())
    notebook.store("my idea", mine, smdl=sr.evaluate(mine, notebook.data.test, 4))
    tables = cells.redraw("smoke", monkeypatch)
    accuracy = sr.evaluate(notebook.baseline, notebook.data.test, metrics=(), config=notebook.config()).correct.mean()
    row = ours(tables["a_table1"]).loc["Baseline", ["Images", "Accuracy", "Insertion", "Stability"]]
    assert row.tolist() == pytest.approx([4, accuracy, rows.insertion.mean(), rows.stability.mean()], abs=1e-4)
    assert tables["a_table1"].frame.Method.tolist()[:2] == ["Baseline", "my_idea"]
    assert tables["a_table1"].frame.Source.tolist() == [OURS] * 2 + ["paper A"] * 8
    assert not {"a_table3", "a_table4"} & tables.keys()


@pytest.mark.parametrize("change", [{"epochs": 2}, {"grid": 2}])
def test_results_of_a_baseline_that_has_changed_are_left_out_and_kept(change, tmp_path):
    first = opened()
    measure_runs(first, ["baseline", "continued"])
    before = next(first.folder.glob("results/*/seed0/baseline/smdl.csv")).read_bytes()
    measure_runs(opened(**change), ["baseline"])
    assert first.results.stale() == ["vit_tiny_patch16_224/seed0/continued"]
    assert first.results.rows(first.model_name, "continued", "smdl").empty
    assert [path.read_bytes() for path in output_folder("replaced").rglob("smdl.csv")] == [before]


def test_another_seed_or_fewer_images_lose_nothing():
    notebook = opened()
    measure_runs(notebook, ["continued"])
    first = notebook.results.rows(notebook.model_name, "continued", "smdl")
    other = sr.train(notebook.baseline, notebook.data, "baseline", notebook.config(seed=5))
    notebook.store("continued", other, smdl=sr.evaluate(other, notebook.data.test, 2))
    assert notebook.results.rows(notebook.model_name, "continued", "smdl").equals(first)
    assert len(read_rows(next(notebook.folder.glob("results/*/seed5/continued/smdl.csv")))) == 2
    measure_runs(opened(search_limit=2), ["continued"])
    assert [len(read_rows(path)) for path in output_folder("replaced").rglob("smdl.csv")] == [4]


def test_only_equally_trained_runs_are_paired(monkeypatch):
    by_hand("baseline", unreached=0)
    for run, epochs, value in [("continued", 1, 0.25), ("gc", 3, 0.5), ("subr", 1, 0.75)]:
        by_hand(run, epochs=epochs, unreached=value)
    tables = cells.redraw("smoke", monkeypatch)
    assert ours(tables["a_table1"]).Unreached.tolist() == [0, 0.25, 0.5, 0.75]
    assert ours(tables["a_table1_paired"]).Unreached.to_dict() == {"Ranking loss": 0.5}
    assert "not trained like the control: GC." in tables["a_table1_paired"].note
    assert tables["claims"].frame.set_index("Than").Verdict["GC"] == "not run"


def test_a_notebooks_control_trains_as_long_as_its_method():
    models = cells.run("04", profile="smoke", settings=QUICK, epochs="2")["models"]
    assert [sr.read_run(model).config.epochs for model in models.values()] == [2, 2]


def test_claims_are_paired_on_the_seeds_that_both_sides_have(monkeypatch):
    by_hand("continued", stability=[0, 0.1, 0.2, 0.3, 0.4], area=0.2)
    by_hand("subr", stability=[0.1, 0.3, 0.5, 0.7, 0.9], area=0.3)
    by_hand("subr", seed=1, stability=0, area=0)
    by_hand("pretrained", "gradcam", base_ch=0.75)
    by_hand("pretrained", "rollout", base_ch=0.5)
    table = cells.redraw("smoke", monkeypatch)["claims"].frame.set_index(["Method", "Has", "Than"])
    stability = table.loc["Ranking loss", "higher Stability", "More cross-entropy"]
    assert stability[["Seeds", "Change", "Change ci95"]].tolist() == pytest.approx([1, 0.3, 2.776445 * 0.005**0.5])
    assert table.Verdict.value_counts()[["holds", "contradicted", "not shown"]].tolist() == [2, 1, 4]
    assert table.Verdict["Ranking loss", "lower Area", "More cross-entropy"] == "contradicted"
    assert table.Change["Grad-CAM", "higher Base CH", "Rollout"] == 0.25


def test_an_ablation_keeps_to_the_shared_seeds_and_a_run_can_be_paired_with_itself():
    for run, seed in [("baseline", 0), ("baseline", 1), ("weight_100", 0)]:
        by_hand(run, seed=seed, flip_iou=0.5)
    by_hand("baseline", "other", flip_iou=[0.5, 0.5, 0.5, 0.5, 1])
    results, rows = Results.of("smoke"), [Row("a", "baseline"), Row("b", "weight_100")]
    assert summary(results, "t", "", rows, ["Area"]).frame.Seeds.tolist() == [2, 1]
    assert summary(results, "t", "", rows, ["Area"], subjects=rows[1:]).frame.Seeds.tolist() == [1, 1]
    paired = summary(results, "t", "", rows, ["Flip IoU", "Flip IoU moved"], control={"evaluation": "other"})
    assert paired.frame[["Flip IoU", "Flip IoU moved"]].iloc[0].tolist() == pytest.approx([-0.1, 0.2])


def test_reproduce_adds_a_profiles_further_seeds(monkeypatch):
    monkeypatch.setitem(PROFILES["smoke"], "repeats", {"seeds": [1], "runs": ["baseline", "averaged"]})
    notebook = opened()
    cli.reproduce("smoke", [], [notebook.model_name], {"seed": 0, "settings": QUICK, "processes": "1"}, repeat=True)
    assert notebook.results.rows(notebook.model_name, "averaged", "transforms").seed.tolist() == ["seed1"] * 4


def test_averaging_over_the_mirror_is_flip_stable(precise, data):
    averaged, images = MirrorAveraged(precise), toys.pictures(3, dtype=torch.float64)
    torch.testing.assert_close(averaged(images), (precise(images) + precise(images.flip(-1))) / 2)
    assert sr.evaluate(averaged, data.test, 4, metrics=["overlap"]).quarter_iou.tolist() == [1] * 4


def test_users_text_stays_text(tmp_path):
    text = r"=cmd|'a_b' & $x$ <b> \input"
    table = Table(
        "t", "Title", pd.DataFrame({"Source": ["this code"], "Model": [text], "Method": ["m"], "X": [-0.5]}), ""
    )
    assert r"=cmd\|'a\_b' \& \$x\$ \<b\> \\input" in table.markdown()
    assert r"=cmd$|$'a\_b' \& \$x\$ $<$b$>$ \textbackslash{}input & m & -0.500 \\" in table.latex()
    table.write(tmp_path)
    assert f",'{text},m,-0.5" in (tmp_path / "t.csv").read_text()
    frame = pd.DataFrame({"image": [text, "'quoted", "NA", "007"], "x": [1.0, np.nan, 3, 4]})
    write_rows(frame, tmp_path / "rows.csv")
    pd.testing.assert_frame_equal(read_rows(tmp_path / "rows.csv"), frame)


@pytest.mark.parametrize("own_data", [False, True])
def test_examples_come_back_and_publishing_leaves_your_pictures_behind(data, tmp_path, own_data):
    notebook = opened(**{"dataset": str(data.train.root)} if own_data else {})
    notebook.store("baseline", model := notebook.baseline)
    examples = notebook.examples("baseline", model)
    stored, boxes = notebook.results.examples(notebook.model_name, "baseline", "smdl")
    for before, after in zip(examples["flip"], stored["flip"], strict=True):
        assert (repr(after), after.insertion, len(boxes)) == (repr(before), before.insertion, 2)
        np.testing.assert_allclose(after.heatmap, before.heatmap, atol=1e-3)
    notebook.show(plots.mirror_comparison({r"$\oops{$": examples}), "pictures")
    notebook.show(plots.histories({r"$\oops{$": model}, ["loss"]), "curves")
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
        Notebook("smoke", None, None, seed, settings)


def test_a_run_that_trains_nothing_pairs_with_any_other(tmp_path):
    results, schedule = Results(tmp_path), {"config": {"epochs": 1}}
    results.open("m", 0, "baseline", schedule | (same := {"weights": "w", "scored_with": {}}))
    for run, record in {"averaged": {}, "consistency": schedule, "longer": {"config": {"epochs": 2}}}.items():
        results.open("m", 0, run, record | same | {"start": "baseline", "start_weights": "w"})
    assert [results.unequal_seeds("m", "consistency", run) for run in ("averaged", "longer")] == [set(), {"seed0"}]


def test_notebook_11s_charts_are_labelled_truly_and_its_columns_defined(monkeypatch, capsys):
    shown = []
    monkeypatch.setattr(Notebook, "show", lambda self, item, name=None: shown.append(item))
    monkeypatch.setattr(
        "subreg_lib.study.summaries.summary", lambda *a, **k: summary(*a, **k) if a[1] == "a_table2" else None
    )
    monkeypatch.setattr(Results, "models", lambda self, known=Results.models: known(self) if len(shown) else [])
    done = cells.run("11", profile="cub20")
    _, table, figure = shown
    assert not [axes.get_title() for axes in figure.axes if "n =" in axes.get_title()]
    assert {"Images", "Images (Grad-ECLIP)"} <= set(table.frame)
    assert len({line.get_color() for axes in figure.axes for line in axes.lines}) == 1
    assert "Figures 1 and 3 show pictures, which are published for the demo only" in capsys.readouterr().out
    opening = next(cli.NOTEBOOKS.glob("11_*")).read_text()
    assert [term for term in ("PG, EPG |", "Zoom-in CH |", "BOR is") if term not in opening] == []
    done["plots"].plt.close(figure)
