"""The verdicts, and the tables of differences, on results written by hand."""

import pandas as pd
import pytest

from subreg_lib.study import Results, claims, tables
from subreg_lib.study.results import write_csv


def store(results, run, evaluation="smdl", seed=0, **columns):
    folder = results.start("net", seed, run, {"weights": run, "scored_with": {}})
    rows = pd.DataFrame({"image": list("abcde"), "search": "exact", "precision": "float32", **columns})
    write_csv(rows, folder / f"{evaluation}.csv")


@pytest.mark.parametrize(
    ("kind", "verdicts"),
    [
        ("higher", ["contradicted", "not shown", "holds"]),
        ("lower", ["holds", "not shown", "contradicted"]),
        ("no lower", ["contradicted", "not contradicted", "holds"]),
        ("no higher", ["holds", "not contradicted", "contradicted"]),
    ],
)
def test_a_verdict_needs_an_interval_that_excludes_zero(kind, verdicts):
    assert [claims.verdict(kind, change, 0.1) for change in (-0.2, 0.1, 0.2)] == verdicts
    assert claims.verdict(kind, 1, float("nan")) == "too few images"


def test_claims_are_paired_on_the_seeds_that_both_sides_have(tmp_path):
    results = Results(tmp_path)
    same = dict.fromkeys(("insertion", "pointing_game", "epg", "deletion"), 0.5)
    store(results, "continued", stability=[0, 0.1, 0.2, 0.3, 0.4], area=0.2, **same)
    store(results, "subr", stability=[0.1, 0.3, 0.5, 0.7, 0.9], area=0.3, **same)
    store(results, "subr", seed=1, stability=0, area=0, **same)
    store(results, "pretrained", "gradcam", base_ch=0.75)
    store(results, "pretrained", "rollout", base_ch=0.5)
    table = claims.build(results).frame.set_index(["Method", "Has", "Than"])

    stability = table.loc["Ranking loss", "higher Stability", "More cross-entropy"]
    assert stability[["Seeds", "Change", "Change ci95"]].tolist() == pytest.approx([1, 0.3, 2.776445 * 0.005**0.5])
    assert table.Verdict.value_counts()[["holds", "contradicted", "not shown"]].tolist() == [2, 1, 4]
    assert table.Verdict["Ranking loss", "lower Area", "More cross-entropy"] == "contradicted"
    assert table.Change["Grad-CAM", "higher Base CH", "Rollout"] == 0.25
    assert table.Verdict["Ranking loss", "higher Stability", "GC"] == "not run"


@pytest.mark.parametrize(("number", "run"), [(1, "subr"), (2, "subr"), (3, "subr_conf"), (4, "weight_100")])
def test_each_of_paper_as_tables_has_its_differences_from_the_control(tmp_path, number, run):
    results = Results(tmp_path)
    for name, value in {"baseline": 0, "continued": 0.25, run: 0.75}.items():
        store(results, name, unreached=value)
    assert tables.build(f"a_table{number}_paired", results).ours.Unreached.tolist() == [0.5]
