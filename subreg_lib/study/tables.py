"""The papers' tables, from stored results. A row whose run has no results is left out."""

from importlib.resources import files
from typing import Any, NamedTuple

import pandas as pd

from subreg_lib.checks import check_choice
from subreg_lib.config import RUNS
from subreg_lib.study.results import Results
from subreg_lib.study.table import CI, OURS, Table, mean_and_interval, paired_difference

SHORT_NAMES = {"deit_tiny": "DeiT-Ti", "vit_base": "ViT-B/16", "vit_large": "ViT-L/16", "resnet18.": "ResNet-18"}
EXPLAINERS = {
    "gradcam": "Grad-CAM",
    "gradcam++": "Grad-CAM++",
    "rollout": "Rollout",
    "scorecam": "Score-CAM",
    "grad_eclip": "Grad-ECLIP",
    "uniform": "Uniform map",
    "center": "Centre map",
}
# A header's column in the per-image scores. They are the row's own evaluation unless another is named after a colon.
METRICS = {
    "Accuracy": "correct:accuracy",
    "Stability": "stability",
    "Flip IoU": "flip_iou",
    "First-quarter IoU": "quarter_iou",
    "Unreached": "unreached",
    "Area": "area",
    "Insertion": "insertion",
    "Deletion": "deletion",
    "PG": "pointing_game",
    "EPG": "epg",
    "PG (Grad-ECLIP)": "pointing_game:grad_eclip",
    "EPG (Grad-ECLIP)": "epg:grad_eclip",
    "Base CH": "base_ch",
    "Reverse CH": "reverse_ch",
    "Zoom-in CH": "zoom_in_ch",
    **{f"{name.title()} r": f"{name}_correlation" for name in ("flip", "rotate", "zoom")},
    **{f"{name.title()} CH": f"{name}_base_ch" for name in ("flip", "rotate", "zoom")},
    **{
        f"{name.title()} r ({EXPLAINERS[method]})": f"{name}_correlation:{method}_equivariance"
        for name in ("flip", "rotate", "zoom")
        for method in ("gradcam", "grad_eclip")
    },
}
_OVERLAP = ["Accuracy", "Stability", "Flip IoU", "First-quarter IoU", "Unreached", "Area", "Insertion", "Deletion"]
_COUNTS = ["No box", "Empty maps"]
_FREE = ("uniform", "center")


class Row(NamedTuple):
    label: str
    run: str
    evaluation: str


def _runs(names: str, evaluation: str = "smdl") -> list[Row]:
    return [Row(RUNS[name]["label"], name, evaluation) for name in names.split()]


def _explainers(methods: Any, suffix: str = "") -> list[Row]:
    return [Row(EXPLAINERS[method], run, method + suffix) for run in ("pretrained", "baseline") for method in methods]


def _with_mean(name: str) -> list[Row]:
    return [*_runs(name, "gradcam"), Row(f"{RUNS[name]['label']} (mean)", name, "gradcam_mean")]


_MAIN = _runs("baseline continued masked averaged gc cgc subr mirror subr_mirror")
_CHECKED = "subr mirror"
_SCORES = _runs("subr_conf subr_cons subr_colla subr_conf_cons subr_conf_colla subr_cons_colla")
TABLES: dict[str, tuple[str, list[Row], list[str]]] = {
    "a_table1": ("Accuracy, stability and faithfulness (paper A, Table 1)", _MAIN, [*_OVERLAP, "Minutes"]),
    "a_table2": (
        "Explanations on the object, by search and by Grad-ECLIP (paper A, Table 2)",
        _MAIN + _explainers(_FREE),
        ["PG", "EPG", "Unreached", *_COUNTS, "Images (Grad-ECLIP)", "PG (Grad-ECLIP)", "EPG (Grad-ECLIP)"],
    ),
    "a_table3": (
        "The scores used in training (paper A, Table 3)",
        [*_runs("continued"), *_SCORES, Row("All three", "subr", "smdl")],
        [*_OVERLAP, "PG", "Minutes"],
    ),
    "a_table4": (
        "The ranking loss's weight (paper A, Table 4)",
        _runs("baseline continued weight_001 weight_010 weight_050 weight_100 mirror subr_mirror"),
        [*_OVERLAP, "PG", "EPG", "Minutes"],
    ),
    "recipes": ("The ranking loss's exact recipe, and the profile's", _runs("subr_exact subr"), [*_OVERLAP, "Minutes"]),
    "recipes_paired": ("The profile's recipe, as changes from the exact one", _runs("subr"), _OVERLAP),
    "other_explainers": (
        "Under explainers that were not trained on, as changes from the equal-epoch control",
        _runs(_CHECKED, "gradcam_equivariance"),
        [f"{name} r ({method})" for method in ("Grad-CAM", "Grad-ECLIP") for name in ("Flip", "Rotate", "Zoom")],
    ),
    "other_transforms": (
        "The search's heat map under a flip, and under transforms that were not trained on, as changes from the "
        "equal-epoch control",
        _runs(_CHECKED, "smdl_equivariance"),
        ["Flip r", "Rotate r", "Zoom r"],
    ),
    "other_fill": (
        "With the hidden-pixel colour that was not trained on, as changes from the equal-epoch control",
        _runs(_CHECKED, "smdl_other_fill"),
        _OVERLAP[1:6],
    ),
    "precision": (
        "The search in bfloat16, as changes from float32",
        _runs("continued mirror", "smdl_bfloat16"),
        [*_OVERLAP[1:6], "Flip IoU moved"],
    ),
    "b_table1": (
        "Accuracy and Grad-CAM content heatmaps (paper B, Table 1)",
        _runs("baseline continued gc cgc linear mlp", "gradcam")
        + [row for name in ("vpt_deep", "vpt_shallow", "vpt_shallow_cgc") for row in _with_mean(name)]
        + _explainers(_FREE),
        ["Accuracy", "Base CH", "Reverse CH", "Zoom-in CH", "BOR", *_COUNTS, "Minutes"],
    ),
    "b_table2": (
        "Content heatmaps of the explainers (paper B, Table 2)",
        _explainers(EXPLAINERS),
        ["Accuracy", "Base CH", "Uniform CH", "PG", *_COUNTS],
    ),
    "equivariance": (
        "How well each map follows a flip, a quarter turn and a 1.25x zoom (paper B, Figure 1, in numbers)",
        _explainers(EXPLAINERS, "_equivariance"),
        ["Flip r", "Rotate r", "Zoom r", "Base CH", "Flip CH", "Rotate CH", "Zoom CH", *_COUNTS],
    ),
}


def _paired(name: str) -> tuple[str, list[Row], list[str]]:
    _, rows, headers = TABLES[name]
    rows = [row for row in rows if row.run not in ("pretrained", "baseline", "continued")]
    return f"Table {name[-1]} as changes from the equal-epoch control", rows, [h for h in headers if h in METRICS]


TABLES |= {f"{name}_paired": _paired(name) for name in TABLES if name.startswith("a_")}
# Tables of differences: what is changed in a row to get the row that it is compared with.
CONTROLS = {name: {"run": "continued"} for name in TABLES if name.endswith("_paired") or name.startswith("other_")}
CONTROLS |= {"recipes_paired": {"run": "subr_exact"}, "precision": {"evaluation": "smdl_float32"}}
# These have rows of the main table too, for comparison.
ABLATIONS = ("a_table3", "a_table3_paired", "a_table4", "a_table4_paired", "recipes")


def short_name(model: str) -> str:
    return next((short for prefix, short in SHORT_NAMES.items() if model.startswith(prefix)), model)


def _cells(
    results: Results, model: str, row: Row, scores: pd.DataFrame, header: str, control: Row | None
) -> dict[str, float]:
    if header in METRICS:
        metric, _, other = METRICS[header].partition(":")
        if other == "accuracy" or (other and row.evaluation not in _FREE):
            scores = Results(results.folder, frozenset(scores.seed)).scores(model, row.run, other)
        if metric not in scores:
            return {}
        if control:
            found = paired_difference(scores, results.scores(model, control.run, other or control.evaluation), metric)
        else:
            found = mean_and_interval(scores, metric)
        return dict(zip((header, header + CI), found, strict=True))
    if header == "Minutes":
        return {} if row.evaluation in _FREE else {header: results.minutes(model, row.run)}
    if header == "Flip IoU moved" and control:  # the share of images on which it is not the same
        both = scores.merge(results.scores(model, *control[1:]), on=["image", "seed"])
        return {header: (both.flip_iou_x != both.flip_iou_y).mean()}
    if header == "Images (Grad-ECLIP)":
        dense = scores if row.evaluation in _FREE else results.scores(model, row.run, "grad_eclip")
        return {header: dense.image.nunique()} if len(dense) else {}
    if header == "Uniform CH":  # on this row's images, which may be a subset
        uniform = results.scores(model, row.run, "uniform")
        return {header: uniform[uniform.image.isin(scores.image)].base_ch.mean()} if len(uniform) else {}
    if header == "BOR":
        return {header: scores.base_ch.mean() / scores.reverse_ch.mean() if scores.reverse_ch.any() else float("nan")}
    return {header: scores[scores.base_ch.isna() if header == "No box" else scores.empty_map > 0].image.nunique()}


def _with_shared_seeds(results: Results, model: str, rows: list[Row]) -> Results:
    """Only the seeds that every row has, so that an ablation's rows can be compared."""
    seeds = [frozenset(scores.seed) for row in rows if len(scores := results.scores(model, *row[1:]))]
    return Results(results.folder, (frozenset.intersection(*seeds) or None) if seeds else None)


def build(name: str, results: Results, *, only_model: str | None = None) -> Table | None:
    """A table by name: every model's rows and the paper's, or one model's. None if we have nothing to compare."""
    check_choice("table", name, TABLES)
    title, rows, headers = TABLES[name]
    found, sources, compared = [], [], set()
    for model in [only_model] if only_model else results.models():
        chosen = _with_shared_seeds(results, model, rows) if name in ABLATIONS else results
        for row in rows:
            scores, control = chosen.scores(model, *row[1:]), None
            if name in CONTROLS and len(scores):
                control = row._replace(**CONTROLS[name])
                scores = scores[scores.seed.isin(chosen.scores(model, *control[1:]).get("seed", ()))]
            if len(scores):
                cells: dict[str, Any] = {"Source": OURS, "Model": short_name(model), "Method": row.label}
                cells |= {"Images": scores.image.nunique(), "Seeds": scores.seed.nunique()}
                for header in headers:
                    cells |= _cells(chosen, model, row, scores, header, control)
                found.append(cells)
                sources.append(scores)
                compared.add(row)
    if not _has_its_subject(name, compared):
        return None
    frame, everything = pd.DataFrame(found), pd.concat(sources)
    searches = " and ".join(sorted(set(everything.search) - {"none"}))
    note = (
        "Means with 95% intervals over the stated test images and seeds; accuracy is on the whole test split. "
        f"Precision: {', '.join(sorted(set(everything.precision)))}."
    ) + (f" Search: {searches}." if searches else "")
    note += " Differences are paired by image and seed." * (name in CONTROLS)
    note += " Minutes are those of the run's own training steps." * ("Minutes" in headers)
    theirs = pd.read_csv(str(files("subreg_lib") / "papers.csv")).query("table == @name")
    if len(theirs) and not only_model:
        source = f"paper {name[0].upper()}"
        frame = pd.concat([frame, theirs[theirs.columns.intersection(frame.columns)].assign(Source=source)])
        note += f" Rows marked {source} are that paper's own figures, on its data and with its definitions."
    return Table(name, title, frame.reset_index(drop=True), note)


def _has_its_subject(name: str, rows: set[Row]) -> bool:
    """An ablation needs one of its own runs, and any table more than the maps that come for free."""
    shared = [row.run for row in _MAIN] if name in ABLATIONS else []
    return any(row.run not in shared and row.evaluation not in _FREE for row in rows)
