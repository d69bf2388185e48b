"""Tables of stored results, in the papers' form. Notebook 11 says which rows and columns each has."""

from collections.abc import Sequence
from importlib.resources import files
from typing import Any, NamedTuple

import pandas as pd

from subreg_lib.comparison import mean_and_interval, paired_change
from subreg_lib.study.results import Results
from subreg_lib.study.tables import CI, HEADERS, LABELS, OURS, Table

SHORT_NAMES = {"deit_tiny": "DeiT-Ti", "vit_base": "ViT-B/16", "vit_large": "ViT-L/16", "resnet18.": "ResNet-18"}
FREE = ("uniform", "center")  # maps that know nothing about the picture


class Row(NamedTuple):
    label: str
    run: str
    evaluation: str = "smdl"


def short_name(model: str) -> str:
    return next((short for prefix, short in SHORT_NAMES.items() if model.startswith(prefix)), model)


def lookup(results: Results, model: str, row: Row, header: str) -> tuple[pd.DataFrame, str]:
    """The rows and the column behind a header. One such as "EPG (Grad-ECLIP)" is from that explainer's rows."""
    name, _, explainer = header.removesuffix(")").partition(" (")
    evaluation = "accuracy" if name == "Accuracy" else row.evaluation
    if explainer and row.evaluation not in FREE:
        evaluation = next(m for m in LABELS if LABELS[m] == explainer) + "_equivariance" * name.endswith(" r")
    return results.rows(model, row.run, evaluation), next((m for m in HEADERS if HEADERS[m] == name), name)


def _cell(results: Results, model: str, row: Row, seeds: set[str], header: str, control: Row | None) -> Sequence[Any]:
    """A value, with its interval if it is a mean; nothing if it was not measured."""
    rows, metric = lookup(results, model, row, header)
    rows = rows[rows.seed.isin(seeds)]
    other = lookup(results, model, control, header)[0] if control else rows
    match metric:
        case _ if rows.empty or (metric == "Minutes" and row.evaluation in FREE):
            return ()
        case "Images":
            return [rows.image.nunique()]
        case "Minutes":
            chains = [chain for f, chain in results.records(model, row.run).items() if f.parent.name in seeds]
            return [sum(chain[0].get("seconds", 0) for chain in chains) / len(chains) / 60]
        case "No box" | "Empty maps":
            return [rows[rows.base_ch.isna() if metric == "No box" else rows.empty_map > 0].image.nunique()]
        case "BOR":
            return [rows.base_ch.mean() / (rows.reverse_ch.mean() or float("nan"))]
        case "Uniform CH":  # on this row's images, which may be a subset
            uniform = results.rows(model, row.run, "uniform")
            return [uniform[uniform.image.isin(rows.image)].base_ch.mean()] if len(uniform) else ()
        case "Flip IoU moved":  # the share of images on which it is not the control's
            return [rows.merge(other, on=["image", "seed"]).eval("flip_iou_x != flip_iou_y").mean()]
    if metric not in rows or metric not in other:
        return ()
    return paired_change(rows, other, metric) if control else mean_and_interval(rows, metric)


def summary(
    results: Results,
    name: str,
    title: str,
    rows: Sequence[Row],
    headers: Sequence[str],
    *,
    control: dict[str, str] | None = None,
    subjects: Sequence[Row] = (),
) -> Table | None:
    """A row for each model and stored run, then the paper's. `control` says what to change in a row to get the one
    that it is paired with. An ablation names its `subjects`: it needs one of them, and keeps to the seeds of all."""
    found, used, unequal = [], [], []
    for model in results.models():
        stored = {row: frame for row in rows if len(frame := results.rows(model, *row[1:]))}
        shared = set.intersection(*(set(frame.seed) for frame in stored.values())) if subjects and stored else set()
        for row, frame in stored.items():
            seeds, other = shared or set(frame.seed), row._replace(**control) if control else None
            if other:
                unequal += [row.label] * bool(unpaired := results.unequal_seeds(model, row.run, other.run))
                seeds = seeds & set(results.rows(model, *other[1:]).seed) - unpaired
            if len(frame := frame[frame.seed.isin(seeds)]):
                cells: dict[str, Any] = {"Source": OURS, "Model": short_name(model), "Method": row.label}
                cells |= {"Images": frame.image.nunique(), "Seeds": len(seeds)}
                for header in headers:
                    cells |= zip((header, header + CI), _cell(results, model, row, seeds, header, other), strict=False)
                found.append(cells)
                used.append((row, frame))
    if not any(row.evaluation not in FREE and row in (subjects or rows) for row, _ in used):
        return None
    frame, everything = pd.DataFrame(found), pd.concat(frame for _, frame in used)
    searches = " and ".join(sorted(set(everything.search) - {"none"}))
    note = "Means with 95% intervals over the stated test images and seeds; accuracy is on the whole test split."
    note += f" Precision: {', '.join(sorted(set(everything.precision)))}." + f" Search: {searches}." * bool(searches)
    note += " Differences are paired by image and seed." * bool(control)
    note += f" Left out where not trained like the control: {', '.join(unequal)}." * bool(unequal)
    note += " Minutes are those of the run's own training steps." * ("Minutes" in headers)
    if len(theirs := pd.read_csv(str(files("subreg_lib") / "papers.csv")).query("table == @name")):
        source = f"paper {name[0].upper()}"
        frame = pd.concat([frame, theirs[theirs.columns.intersection(frame.columns)].assign(Source=source)])
        note += f" Rows marked {source} are that paper's own figures, on its data and with its definitions."
    return Table(name, title, frame.reset_index(drop=True), note)
