"""The manual's tables, taken from the committed results. `python -m tests.quoted` rewrites them in place."""

import re
from functools import cache, partial

import pandas as pd

from subreg_lib.study import Results, planted
from subreg_lib.study.tables import LABELS, OURS
from tests.benchmarks.drafts import SCORES, TRANSFORMS, summary
from tests.toys import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RESULTS = ROOT / "data" / "results"
MOVED = "cub20_transforms"


def published(profile, name):
    """The cells of a committed table, which test_quoted.py checks against the committed results."""
    lines = (ROOT / "figures" / profile / f"{name}.md").read_text().splitlines()
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("|"))
    return pd.DataFrame(rows, columns=header)


def study(name, *columns, profile="cub20"):
    """Our rows of a table; by default all its columns."""
    frame = published(profile, name)
    frame = frame[frame.Source == OURS].drop(columns=["Source", "Model"])
    return frame[["Method", *columns]] if columns else frame


def headline_results():
    columns = "Seeds", "Flip", "Shift", "Zoom", "Tilt", "Mean", "Chance", "Accuracy", "Insertion", "Deletion"
    frame = study("transforms", *columns, profile=MOVED)
    return frame.apply(lambda cells: cells if cells.name == "Mean" else cells.str.split(" ±").str[0])


def verdicts(profile, by):
    """The claims that this profile's results can test."""
    frame = published(profile, "claims").query("By == @by and Verdict != 'not run'")
    return frame.drop(columns=["By"] + ["Model"] * (frame.Model.nunique() == 1))


def benchmark(*sections):
    return pd.concat([pd.read_csv(RESULTS / "benchmark" / f"{name}.csv") for name in sections], ignore_index=True)


def _shown(frame, **formats):
    """These columns in these formats, under readable headers."""
    headers = {"peak_gb": "Peak GB", "speedup": "Speed-up", "gpu_hours": "GPU-hours", "pass_time": "A pass's time"}
    cells = {
        headers.get(name, name.title()): frame[name].map(form.format, na_action="ignore")
        for name, form in formats.items()
        if frame[name].notna().any()
    }
    return pd.DataFrame(cells).fillna("")


def timings(*sections, against=False):
    frame = benchmark(*sections).reindex(columns=benchmark("cams").columns)
    named = dict.fromkeys(["operation", "model", "batch", "precision"], "{}") | {"seconds": "{:.3g}"}
    rest = {"against": "{}"} if against else {}
    return _shown(frame, **named, **rest, speedup="{:.1f}x", peak_gb="{:.1f}", note="{}")


def drafted():
    others = sorted(path.stem for path in (RESULTS / "benchmark").glob("drafts_*_quality.csv"))
    return pd.DataFrame(summary(benchmark("quality", "quality_vit_b", *others)))


def headline():
    frame = drafted()
    each = frame.itertuples()
    frame["cell"] = [f"{x.speedup:.1f}x ({x.seconds:.3g} s) at {x.of_greedys_insertion:.1%}" for x in each]
    wide = frame.pivot_table("cell", "model", "precision", "first", sort=False)
    return wide.rename_axis("Model").reset_index().fillna("")


def quality():
    frame = drafted()
    shown = _shown(frame, model="{}", precision="{}", images="{}", seconds="{:.3g}", speedup="{:.1f}x")
    shown["Of greedy's Insertion"] = frame.of_greedys_insertion.map("{:.1%}".format)
    for name in SCORES:
        parts = frame[[name, f"{name}_change", f"{name}_ci95"]].to_numpy()
        shown[name.title()] = ["{:.3f} ({:+.3f} ± {:.3f})".format(*row) for row in parts]
    return shown


def drafted_overlap():
    names = {f"{name}_quarter_iou": f"First quarter, {name}" for name in [*TRANSFORMS, "mean"]}
    names |= {"mean_chance_iou": "First quarter, by chance", "mean_iou": "Selection, mean", "area": "Area"}
    frame = benchmark("drafts_deit_ti_overlap").set_index(["name", "metric"])
    exact, draft = (frame.loc[kind].loc[list(names)] for kind in ("exact", "draft"))
    cells = pd.DataFrame({"Exact": exact["mean"], "Draft": draft["mean"]}).map("{:.3f}".format)
    cells["Change"] = [f"{x.change:+.3f} ± {x.change_ci95:.3f}" for x in draft.itertuples()]
    return cells.rename(index=names).rename_axis("Figure").reset_index()


def smoothing():
    names = {"search": "Search", "search, smooth=16": "Search, smooth=16"} | LABELS
    columns = {
        "r": "r",
        "chance_r": "r by chance",
        "insertion": "Insertion",
        "insertion_by_region": "Insertion by region",
    }
    means = benchmark("smoothing").groupby("map", sort=False)[list(columns)].mean()
    cells = means.map("{:.2f}".format, na_action="ignore").fillna("")
    return cells.rename(index=names, columns=columns).rename_axis("Map").reset_index()


def shortcuts(evaluation):
    return planted.stored(evaluation, lambda profile: Results(RESULTS / profile))


def repairs():
    means = planted.outcomes(shortcuts("repairs").query("kind != 'cast'"), "data", "model").reset_index()
    return means.rename(columns=str.title).map(lambda x: f"{x:.3f}" if isinstance(x, float) else x)


def projection():
    return _shown(benchmark("projection"), profile="`{}`", model="{}", part="{}", gpu_hours="{:.3g}", pass_time="{}")


TABLES = {name: partial(study, name) for name in (path.stem for path in (ROOT / "figures/cub20").glob("*.md"))} | {
    "headline_results": headline_results,
    **{name: partial(study, name, profile=MOVED) for name in ("transforms", "transforms_paired", "trade_off")},
    **{f"{name}_224": partial(study, name, profile="imagenette") for name in ("transforms", "transforms_paired")},
    "claims_transforms": partial(verdicts, MOVED, "Ours"),
    **{f"claims_{by.lower()}": partial(verdicts, "cub20", by) for by in ("A", "B", "Ours")},
    "claims_imagenet": partial(verdicts, "imagenet1k_sample", "B"),
    "headline_speed": headline,
    "searches": partial(timings, "search", "fine_grid"),
    "exact": partial(timings, "exact", "ranking"),
    "peers": partial(timings, "cams", "attention_maps", "losses", against=True),
    "workflow": partial(timings, "workflow", "scaling", "memory"),
    "interfaces": partial(timings, "interfaces"),
    "alarms": lambda: planted.alarms(shortcuts("shortcuts")).reset_index(),
    "repairs": repairs,
    "smoothing": smoothing,
    "smoothing_speed": partial(timings, "smoothing_speed"),
    "quality": quality,
    "drafted_overlap": drafted_overlap,
    "projection": projection,
}


@cache
def _markdown(name):
    frame = TABLES[name]()
    lines = [frame.columns, ["---"] * frame.shape[1], *frame.astype(str).to_numpy()]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def refreshed(text):
    """`text` with each `<!-- table: name -->` followed by that table as it now is."""
    return re.sub(r"(<!-- table: (\w+) -->\n)\n?(?:\|.*\n)*\n?", lambda m: f"{m[1]}\n{_markdown(m[2])}\n", text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(refreshed(page.read_text()))
