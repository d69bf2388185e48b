"""What the manual and the committed tables say is what the committed results say."""

import pandas as pd
import pytest
import torch

from subreg_lib.attribution.regions import grid_side
from subreg_lib.config import PROFILES, RUNS, Config
from subreg_lib.storage import read_json
from subreg_lib.study import Results, planted
from tests import cells, quoted
from tests.quoted import PAGES, RESULTS
from tests.toys import ROOT

PUBLISHED = sorted({path.parent.name for path in ROOT.glob("figures/*/*.md")})
CUB = Results(RESULTS / "cub20")


def says(page, *phrases):
    text = " ".join((ROOT / page).read_text().split())
    assert [phrase for phrase in phrases if phrase not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_quoted_figures_are_the_committed_results(page):
    assert quoted.refreshed(page.read_text()) == page.read_text(), "Run: .venv/bin/python -m tests.quoted"


def test_a_changed_figure_is_noticed():
    text = (ROOT / "README.md").read_text()
    assert quoted.refreshed(changed := text.replace("| 0.8", "| 0.9", 1)) == text != changed


@pytest.mark.parametrize("profile", PUBLISHED)
def test_notebook_11_redraws_the_committed_tables_from_the_committed_results(profile, monkeypatch, tmp_path):
    monkeypatch.setenv("SUBREG_HOME", str(tmp_path))
    committed = {path.stem: path.read_text() for path in (ROOT / "figures" / profile).glob("*.md")}
    assert committed == {name: table.markdown() for name, table in cells.redraw(profile, monkeypatch).items()}
    assert Results(RESULTS / profile).stale() == []


def numbers(profile, name):
    return pd.read_csv(ROOT / "figures" / profile / f"{name}.csv").query("Source == 'this code'").set_index("Method")


def test_the_committed_study_is_the_profiles():
    repeats, model = PROFILES["cub20"]["repeats"], CUB.models()[0]
    for run in repeats["runs"]:
        scores = CUB.rows(model, run, "smdl")
        assert scores.groupby("seed").size().to_dict() == {f"seed{seed}": 200 for seed in (0, *repeats["seeds"])}, run
        assert (set(scores.search), scores.label.nunique()) == ({"exact"}, 20), run
    for path in CUB.folder.glob("*/*/*/run.json"):
        if stored := read_json(path).get("config"):
            run = path.parent.name if path.parent.name in RUNS else None  # notebooks 08 and 09 sweep the rest
            now = Config.from_profile("cub20", run, seed=stored["seed"], precision=stored["precision"], min_crop=0.5)
            # A reused run keeps the settings of its day for losses that it does not have.
            unread = {name for name in stored if name.startswith("mirror") and "mirror" not in path.parent.name}
            unread |= {"flip", *(() if run else ("subr_weight", "score_weights", "exact_recipe"))}
            assert Config(**stored).model_dump(exclude=unread) == now.model_dump(exclude=unread), path


def test_the_prose_on_cub_quotes_its_results():
    table = numbers("cub20", "a_table1")
    ours, theirs = table.Stability[["Mirror consistency", "Ranking loss"]] - table.Stability["Baseline"]
    baseline, subr = (Config.from_profile("cub20", run) for run in ("baseline", "subr"))
    size = subr.model_options["img_size"]
    side = grid_side(torch.zeros(1, 3, size, size), subr.grid)
    says("README.md", f"gains {ours / theirs:.1f} times")
    says(
        "docs/results.md",
        f"gains {ours:.3f} Stability, {ours / theirs:.1f} times the ranking loss's {theirs:.3f}",
        f"Flip IoU of {table['Flip IoU']['Mirror consistency']:.2f}",
        f"at {size} px with {side}x{side} regions",
        f"trains for {baseline.epochs} epochs",
        f"adds {subr.epochs} on",
        f"weight of {subr.subr_weight} and",
    )


def test_the_prose_on_transforms_quotes_its_results():
    cub, large = (numbers(profile, "transforms_paired").loc["Consistency"] for profile in (quoted.MOVED, "imagenette"))
    says("README.md", f"{cub.Images:.0f} test pictures", f"by {cub.Mean:.2f} over", f"by {large.Mean:.2f} in a small")
    says("docs/results.md", f"by {cub.Mean:.2f} on average", f"chance by only {cub.Chance:.2f}")
    plain = numbers(quoted.MOVED, "transforms_paired").Mean["Augmented cross-entropy"]
    says("README.md", f"give {plain:.2f} of that gain")
    says("docs/results.md", f"gains {plain:.2f}. The penalty and its anchor add {cub.Mean - plain:.2f}")


@pytest.mark.parametrize("profile", [quoted.MOVED, "imagenette"])
def test_the_committed_runs_under_transforms_are_the_profiles(profile):
    for path in (RESULTS / profile).glob("*/*/*/run.json"):
        if path.parent.name in RUNS and (stored := read_json(path).get("config")):
            chosen = {name: stored[name] for name in ("seed", "precision", "min_crop", "flip")}
            assert Config(**stored) == Config.from_profile(profile, path.parent.name, **chosen), path


def test_the_prose_on_shortcuts_quotes_its_results():
    found, repairs = quoted.shortcuts("shortcuts"), quoted.shortcuts("repairs").query("kind != 'cast'")
    learnt, clean = found.flagged[found.fooled >= planted.LEARNT], found.flagged[found.kind.isna()]
    means, each = planted.outcomes(repairs), planted.outcomes(repairs, "data", "model").Recall.unstack()
    assert not clean.any()
    assert means.Others["Transplant"] >= means.Others["No repair"]
    says(
        "docs/shortcuts.md",
        f"flags {learnt.sum()} of the {len(learnt)} learnt cues, and none of the {len(clean)} clean",
        f"from {means.Fooled['No repair']:.0%} to {means.Fooled['Transplant']:.0%}",
        f"below {means.Fooled.drop(['Transplant', 'Clean data']).min():.0%}",
        f"{means.Recall['Transplant'] / means.Recall['Clean data']:.0%} of the ceiling's",
        f"{(each.Transplant / each['Clean data']).min():.0%} at worst",
    )


def test_the_prose_on_imagenet_and_speed_quotes_its_results():
    maps, moved = (
        numbers("imagenet1k_sample", name).set_index("Model", append=True).Images.astype(int)
        for name in ("b_table2", "equivariance")
    )
    says(
        "docs/results.md",
        f"ImageNet, {maps['Score-CAM', 'DeiT-Ti']} validation images",
        f"on {maps['Score-CAM', 'ResNet-18']} for ResNet-18 and {maps['Score-CAM', 'ViT-B/16']} for ViT-B",
        f"equivariance is on {moved['Grad-CAM', 'ViT-B/16']}.",
    )
    (hardware,) = quoted.benchmark("quality", "quality_vit_b").hardware.unique()
    says("README.md", f"on {hardware}", f"{2 * sum(range(50)):,} forward passes for 49 regions")
