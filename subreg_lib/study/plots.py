"""Figures. Each function returns a matplotlib Figure; titles are plain text, never mathtext."""

from collections.abc import Mapping, Sequence
from textwrap import wrap
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator
from torch import nn

from subreg_lib.attribution.explanation import Explanation
from subreg_lib.attribution.regions import colours
from subreg_lib.config import RUNS
from subreg_lib.data.images import Dataset, ImageSet
from subreg_lib.metrics.boxes import ZOOM_IN, box_mask, energy_inside
from subreg_lib.metrics.overlap import iou
from subreg_lib.shapes import Images
from subreg_lib.study.results import Examples, Results
from subreg_lib.study.table import CI, Table
from subreg_lib.study.tables import CONTROLS, EXPLAINERS

VIEWS = {"original": "original", "flip": "mirrored", "rotate": "rotated", "zoom": "zoomed"}
LOWER_IS_BETTER = ("Area", "Deletion", "Unreached", "Reverse CH")


def _grid(rows: int, columns: int, width: float = 1.9, height: float = 2.05, **options: Any) -> tuple[Figure, Any]:
    size = (columns * width, rows * height)
    return plt.subplots(rows, columns, figsize=size, squeeze=False, layout="constrained", **options)


def _picture(axes: Axes, picture: Any, title: str = "", row_label: str = "") -> None:
    axes.imshow(picture, interpolation="lanczos")
    axes.set_title(title, fontsize=8.5, parse_math=False)
    axes.set_ylabel(row_label, parse_math=False)
    axes.set(xticks=[], yticks=[], frame_on=False)


def _boxes(axes: Axes, boxes: torch.Tensor) -> None:
    for x0, y0, x1, y1 in boxes.tolist():
        axes.add_patch(Rectangle((x0 - 0.5, y0 - 0.5), x1 - x0, y1 - y0, fill=False, edgecolor="#00e5ff"))


def _insertion(axes: Axes, explanations: Mapping[str, Explanation]) -> None:
    for label, e in explanations.items():
        assert e.path is not None
        (line,) = axes.plot(e.path.area, e.path.kept, label=f"{label}, AUC {e.insertion:.2f}")
        stop = e.path.stop(e.threshold)
        axes.plot(e.path.area[stop], e.path.kept[stop], "o", color=line.get_color())
    axes.axhline(e.threshold, color="grey", linestyle=":", linewidth=1)
    axes.set(xlim=(0, 1), ylim=(0, 1.03), xlabel="area shown", ylabel="class probability")
    axes.legend(loc="lower right", fontsize=7.5, handlelength=1)


def gallery(images: ImageSet, columns: int = 8) -> Figure:
    """Pictures with their class and boxes."""
    figure, grid = _grid(-(-len(images) // columns), columns, 1.5, 1.85)
    for axes in grid.flat[len(images) :]:
        axes.set_axis_off()
    for axes, (picture, label, boxes) in zip(grid.flat, images, strict=False):
        _picture(axes, picture, images.classes[label].replace(", ", "\n", 1).replace("_", " ")[:34])
        _boxes(axes, boxes)
    return figure


def data_summary(data: Dataset, box_shares: Sequence[float]) -> Figure:
    figure, [[counts, shares]] = _grid(1, 2, 4.5, 2.7)
    splits = ("train", "val", "test")
    labels = pd.DataFrame([(s, r.label) for s in splits for r in getattr(data, s).records], columns=["split", "class"])
    sns.histplot(labels, x="class", hue="split", multiple="stack", discrete=True, shrink=0.85, linewidth=0, ax=counts)
    sns.move_legend(counts, "center left", bbox_to_anchor=(1, 0.5), frameon=False)
    counts.xaxis.set_major_locator(MaxNLocator(integer=True))
    sns.histplot(box_shares, bins=20, binrange=(0, 1), ax=shares)
    counts.set(ylabel="images")
    shares.set(xlabel="share of the model's input inside the boxes", ylabel="images")
    return figure


def search_steps(e: Explanation, most: int = 7) -> Figure:
    """The picture uncovered pick by pick up to the selection, and the two curves along the whole order."""
    assert e.path is not None
    stop = e.path.stop(e.threshold)
    shown = np.unique(np.linspace(1, max(stop, min(most, len(e.path.order))), most).round().astype(int))
    figure = plt.figure(figsize=(1.55 * most, 4.4), layout="constrained")
    top, bottom = figure.subfigures(2, 1, squeeze=False, height_ratios=(1, 1.2))[:, 0]
    for axes, picks in zip(top.subplots(1, len(shown), squeeze=False)[0], shown, strict=True):
        title = f"pick {picks}{' (stop)' * int(picks == stop)}: p = {e.path.kept[picks]:.2f}"
        _picture(axes, e.cutout(picks), title)
    curves, heat = bottom.subplots(1, 2, width_ratios=(3.2, 1))
    _insertion(curves, {"insertion": e})
    curves.plot(e.path.area, e.path.removed, label=f"deletion, AUC {e.deletion:.2f}")
    curves.set(xlabel="area picked")
    curves.legend(loc="center right")
    _picture(heat, e.overlay(), e.label)
    return figure


def _flip_iou(e: Explanation, mirrored: Explanation) -> float:
    selection, other = (path.mask(path.stop(e.threshold)) for path in (e.path, mirrored.path) if path)
    return iou(selection, other[:, ::-1])


def _pair(row: Sequence[Axes], label: str, e: Explanation, mirrored: Explanation) -> None:
    flip_iou = _flip_iou(e, mirrored)
    _picture(row[0], e.cutout(), f"selection {e.area:.0%}", label)
    _picture(row[1], mirrored.cutout(), f"mirrored {mirrored.area:.0%}, IoU {flip_iou:.2f}")
    _picture(row[2], e.overlay(), "heat map")
    _picture(row[3], mirrored.overlay(), "mirrored")


def mirror_comparison(models: Mapping[str, Examples], *, curves: bool = True) -> Figure:
    """Paper A's Figure 1; without `curves`, its Figure 3. A row for each image and model."""
    images = len(next(iter(models.values()))["original"])
    if curves:
        rows = images * len(models)
        figure, grid = _grid(rows, 5, 2.1, 2.05 + 0.4 / rows, width_ratios=[1, 1, 1, 1, 1.2])
    else:
        figure, grid = _grid(len(models), 4 * images, 1.7, 1.9)
    for index, (label, examples) in enumerate(models.items()):
        for image, (e, mirrored) in enumerate(zip(examples["original"], examples["flip"], strict=True)):
            row = grid[image * len(models) + index] if curves else grid[index, 4 * image :]
            _pair(row, label if curves or image == 0 else "", e, mirrored)
            if curves:
                _insertion(row[4], {"original": e, "mirrored": mirrored})
    return figure


def cases(models: Mapping[str, Examples], titles: Sequence[str], boxes: Sequence[torch.Tensor]) -> Figure:
    """A column for each image. For each model, a row of selections and a row of the mirrors', mirrored back."""
    figure, grid = _grid(2 * len(models), len(titles), 1.9, 2.2)
    for rows, (label, examples) in zip(grid.reshape(len(models), 2, -1), models.items(), strict=True):
        for column, (e, mirrored) in enumerate(zip(examples["original"], examples["flip"], strict=True)):
            flip_iou = _flip_iou(e, mirrored)
            title = titles[column] if rows[0, 0] is grid[0, 0] else ""
            heading = [part for line in title.splitlines() for part in wrap(line[-60:], 20)]
            _picture(
                rows[0, column],
                e.cutout(),
                "\n".join([*heading, *wrap(e.label, 22, max_lines=2)]),
                "" if column else label,
            )
            _picture(
                rows[1, column],
                mirrored.cutout()[:, ::-1],
                f"Flip IoU {flip_iou:.2f}",
                "" if column else "its mirror, turned back",
            )
            _boxes(rows[0, column], boxes[column])
    return figure


def explorer_view(e: Explanation, moved: Explanation, transform: str, picks: int) -> Figure:
    """An explanation beside that of the transformed image; for a search, after this many picks."""
    figure, [row] = _grid(1, 5 if e.path else 4, 2.2, 2.55)
    for (left, right), x, view in ((row[:2], e, "original"), (row[2:4], moved, VIEWS[transform])):
        if x.path:
            _picture(left, x.cutout(picks), f"{view}, {picks} picks: p = {x.path.kept[picks]:.2f}")
        else:
            _picture(left, x.picture, view)
        _picture(right, x.overlay(), f"heat map for {x.label}")
    if e.path:
        _insertion(row[4], {"original": e, VIEWS[transform]: moved})
        row[4].axvline(e.path.area[picks], color="black", linewidth=1)
    return figure


def transformed_maps(rows: Mapping[str, Examples]) -> Figure:
    """Paper B's Figure 1: the maps of each image and of its transformed copies, a row for each explainer or model."""
    first = next(iter(rows.values()))
    cells = [(image, view) for image in range(len(first["original"])) for view in first]
    figure, grid = _grid(len(rows) + 1, len(cells), 1.45, 1.5)
    for column, (image, view) in enumerate(cells):
        _picture(grid[0, column], first[view][image].picture, VIEWS[view])
        for axes, (label, examples) in zip(grid[1:, column], rows.items(), strict=True):
            _picture(axes, examples[view][image].overlay(), row_label="" if column else label)
    return figure


def content_heatmaps(e: Explanation, corners: Sequence[Sequence[float]]) -> Figure:
    """Paper B's Figure 5: the part of a map that each content heatmap counts."""
    boxes = torch.tensor(corners).reshape(-1, 4)
    inside = box_mask(boxes, e.heatmap.shape)
    masks = {"Base": inside, "Reverse": 1 - inside, "Zoom-in": box_mask(boxes, e.heatmap.shape, ZOOM_IN)}
    figure, [row] = _grid(1, 4, 2.2, 2.45)
    _picture(row[0], e.picture, "the object's boxes")
    _boxes(row[0], boxes)
    for axes, (name, mask) in zip(row[1:], masks.items(), strict=True):
        faded = 255 - (255 - e.overlay()) * (0.15 + 0.85 * mask.numpy()[..., None])
        _picture(axes, faded.astype(np.uint8), f"{name} CH {energy_inside(torch.from_numpy(e.heatmap), mask):.2f}")
    return figure


def histories(runs: Mapping[str, pd.DataFrame], columns: Sequence[str]) -> Figure:
    """Columns of training histories against the epoch."""
    figure, [row] = _grid(1, len(columns), 3.3, 2.7)
    for axes, column in zip(row, columns, strict=True):
        for label, history in runs.items():
            values = history.get(column, pd.Series(dtype=float)).dropna()
            axes.plot(values.index, values, "o-", markersize=3.5, label=label)
        axes.set(xlabel="epoch", title=column.replace("val_", "held-out ").replace("_", " "))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    plt.setp(row[0].legend().get_texts(), parse_math=False)
    return figure


def intervals(table: Table, columns: Sequence[str] | None = None) -> Figure:
    """Our rows of a table as means with 95% intervals, a panel for each metric."""
    ours = table.ours.reset_index()
    columns = columns or [name for name in ours if name + CI in ours and name != "Unreached"]
    names = ours.Method if ours.Model.nunique() == 1 else ours.Model + ", " + ours.Method
    if ours.Images.nunique() > 1:
        names = names + " (n = " + ours.Images.astype(int).astype(str) + ")"
    across = min(len(columns), 4)
    figure, grid = _grid(-(-len(columns) // across), across, 2.1 + 2.2 / across, 0.8 + 0.25 * len(ours), sharey=True)
    methods = ours.Method.unique()
    palette = dict(zip(methods, sns.color_palette("colorblind", len(methods)), strict=True))
    for axes in grid.flat[len(columns) :]:
        axes.set_axis_off()
    for axes, column in zip(grid.flat, columns, strict=False):
        if table.name in CONTROLS:
            axes.axvline(0, color="black", linewidth=0.8)
        axes.errorbar(ours[column], ours.index, xerr=ours[column + CI], fmt="none", ecolor="grey", linewidth=1)
        sns.scatterplot(
            ours, x=column, y=ours.index, hue="Method", palette=palette, legend=False, s=55, zorder=3, ax=axes
        )
        axes.set(title=f"{column} {'↓' if column in LOWER_IS_BETTER else '↑'}", xlabel="", ylabel="")
        axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        axes.set_yticks(ours.index, names, parse_math=False)
    grid[0, 0].set_ylim(len(ours) - 0.5, -0.5)
    return figure


def paper_a_figures(results: Results, model: str) -> dict[str, Figure]:
    """Figures 1 and 3, where their examples are stored."""
    stored = {run: results.examples(model, run, "smdl") for run in ("baseline", "gc", "cgc", "subr")}
    if not stored["baseline"] or not stored["subr"]:
        return {}
    everyone = {RUNS[run]["label"]: examples for run, examples in stored.items() if examples}
    before_and_after = {RUNS[run]["label"]: stored[run] for run in ("baseline", "subr")}
    return {"a_figure1": mirror_comparison(before_and_after), "a_figure3": mirror_comparison(everyone, curves=False)}


def paper_b_figures(results: Results, model: str) -> dict[str, Figure]:
    """Figures 1 and 5, where their examples are stored."""
    for run in ("pretrained", "baseline"):
        stored = {
            label: found for method, label in EXPLAINERS.items() if (found := results.examples(model, run, method))
        }
        if gradcam := stored.get(EXPLAINERS["gradcam"]):
            content = content_heatmaps(gradcam["original"][0], results.example_boxes(model, run)[0])
            return {"b_figure1": transformed_maps(stored), "b_figure5": content}
    return {}


def model_inputs(model: nn.Module, rows: Mapping[str, Images]) -> Figure:
    """Normalised batches as pictures, a row for each."""
    figure, grid = _grid(len(rows), len(next(iter(rows.values()))), 1.7, 1.7)
    for row, (label, images) in zip(grid, rows.items(), strict=True):
        for column, picture in enumerate(colours(model, images).permute(0, 2, 3, 1).cpu()):
            _picture(row[column], picture, row_label="" if column else label)
    return figure
