"""Figures. Each function returns a matplotlib Figure; titles are plain text, never mathtext."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import seaborn as sns
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator
from torch import nn

from subreg_lib.attribution.explanation import Explanation
from subreg_lib.attribution.regions import colours
from subreg_lib.metrics import overlap
from subreg_lib.metrics.boxes import ZOOM_IN, box_mask, energy_inside
from subreg_lib.runs import read_run
from subreg_lib.shapes import Images
from subreg_lib.storage import atomic
from subreg_lib.study.results import Examples

VIEWS = {"flip": "mirrored", "rotate": "rotated", "zoom": "zoomed", "shift": "shifted", "tilt": "tilted"}
sns.set_theme(style="whitegrid", palette="colorblind", font_scale=0.85)


def as_bytes(figure: Figure, kind: str) -> bytes:
    """A "png", or a "jpg" for a figure with pictures in it. The figure is closed."""
    options = {"optimize": True} | ({"quality": 80, "subsampling": 0} if kind == "jpg" else {})
    figure.savefig(buffer := io.BytesIO(), format=kind, dpi=100, bbox_inches="tight", pil_kwargs=options)
    plt.close(figure)
    return buffer.getvalue()


def save(figure: Figure, path: Path) -> bytes:
    with atomic(path) as scratch:
        scratch.write_bytes(content := as_bytes(figure, path.suffix[1:]))
    return content


def panels(rows: int, columns: int, width: float = 1.9, height: float = 2.05, **options: Any) -> tuple[Figure, Any]:
    size = (columns * width, rows * height)
    return plt.subplots(rows, columns, figsize=size, squeeze=False, layout="constrained", **options)


def picture(axes: Axes, pixels: Any, title: str = "", row_label: str = "") -> None:
    axes.imshow(pixels, interpolation="lanczos")
    axes.set_title(title, fontsize=8.5, parse_math=False)
    axes.set_ylabel(row_label, parse_math=False)
    axes.set(xticks=[], yticks=[], frame_on=False)


def outline(axes: Axes, boxes: torch.Tensor) -> None:
    for x0, y0, x1, y1 in boxes.tolist():
        axes.add_patch(Rectangle((x0 - 0.5, y0 - 0.5), x1 - x0, y1 - y0, fill=False, edgecolor="#00e5ff"))


def insertion_curves(axes: Axes, explanations: Mapping[str, Explanation]) -> None:
    for label, e in explanations.items():
        assert e.path is not None
        (line,) = axes.plot(e.path.area, e.path.kept, label=f"{label}, AUC {e.insertion:.2f}")
        stop = e.path.stop(e.threshold)
        axes.plot(e.path.area[stop], e.path.kept[stop], "o", color=line.get_color())
    axes.axhline(e.threshold, color="grey", linestyle=":", linewidth=1)
    axes.set(xlim=(0, 1), ylim=(0, 1.03), xlabel="area shown", ylabel="class probability")
    axes.legend(loc="lower right", fontsize=7.5, handlelength=1)


def search_steps(e: Explanation, most: int = 7) -> Figure:
    """The picture uncovered pick by pick up to the selection, and the two curves along the whole order."""
    assert e.path is not None
    stop = e.path.stop(e.threshold)
    shown = np.unique(np.linspace(1, max(stop, min(most, len(e.path.order))), most).round().astype(int))
    figure = plt.figure(figsize=(1.55 * most, 4.4), layout="constrained")
    top, bottom = figure.subfigures(2, 1, squeeze=False, height_ratios=(1, 1.2))[:, 0]
    for axes, picks in zip(top.subplots(1, len(shown), squeeze=False)[0], shown, strict=True):
        title = f"pick {picks}{' (stop)' * int(picks == stop)}: p = {e.path.kept[picks]:.2f}"
        picture(axes, e.cutout(picks), title)
    curves, heat = bottom.subplots(1, 2, width_ratios=(3.2, 1))
    insertion_curves(curves, {"insertion": e})
    curves.plot(e.path.area, e.path.removed, label=f"deletion, AUC {e.deletion:.2f}")
    curves.set(xlabel="area picked")
    curves.legend(loc="center right")
    picture(heat, e.overlay(), e.label)
    return figure


def flip_iou(e: Explanation, mirrored: Explanation) -> float:
    selection, other = (overlap.selection(path, e.threshold) for path in (e.path, mirrored.path) if path)
    return overlap.iou(selection, other[:, ::-1])


def mirror_comparison(models: Mapping[str, Examples], *, curves: bool = True) -> Figure:
    """Paper A's Figure 1; without `curves`, its Figure 3. A row for each image and model."""
    images = len(next(iter(models.values()))["original"])
    if curves:
        rows = images * len(models)
        figure, grid = panels(rows, 5, 2.1, 2.05 + 0.4 / rows, width_ratios=[1, 1, 1, 1, 1.2])
    else:
        figure, grid = panels(len(models), 4 * images, 1.7, 1.9)
    for index, (label, examples) in enumerate(models.items()):
        for image, (e, mirrored) in enumerate(zip(examples["original"], examples["flip"], strict=True)):
            row = grid[image * len(models) + index] if curves else grid[index, 4 * image :]
            picture(row[0], e.cutout(), f"selection {e.area:.0%}", label if curves or image == 0 else "")
            picture(row[1], mirrored.cutout(), f"mirrored {mirrored.area:.0%}, IoU {flip_iou(e, mirrored):.2f}")
            picture(row[2], e.overlay(), "heat map")
            picture(row[3], mirrored.overlay(), "mirrored")
            if curves:
                insertion_curves(row[4], {"original": e, "mirrored": mirrored})
    return figure


def transformed_maps(rows: Mapping[str, Examples]) -> Figure:
    """Paper B's Figure 1: the maps of each image and of its transformed copies, a row for each explainer or model."""
    first = next(iter(rows.values()))
    cells = [(image, view) for image in range(len(first["original"])) for view in first]
    figure, grid = panels(len(rows) + 1, len(cells), 1.45, 1.5)
    for column, (image, view) in enumerate(cells):
        picture(grid[0, column], first[view][image].picture, VIEWS.get(view, view))
        for axes, (label, examples) in zip(grid[1:, column], rows.items(), strict=True):
            picture(axes, examples[view][image].overlay(), row_label="" if column else label)
    return figure


def content_heatmaps(e: Explanation, corners: Sequence[Sequence[float]]) -> Figure:
    """Paper B's Figure 5: the part of a map that each content heatmap counts."""
    boxes = torch.tensor(corners).reshape(-1, 4)
    inside = box_mask(boxes, e.heatmap.shape)
    masks = {"Base": inside, "Reverse": 1 - inside, "Zoom-in": box_mask(boxes, e.heatmap.shape, ZOOM_IN)}
    figure, [row] = panels(1, 4, 2.2, 2.45)
    picture(row[0], e.picture, "the object's boxes")
    outline(row[0], boxes)
    for axes, (name, mask) in zip(row[1:], masks.items(), strict=True):
        faded = 255 - (255 - e.overlay()) * (0.15 + 0.85 * mask.numpy()[..., None])
        picture(axes, faded.astype(np.uint8), f"{name} CH {energy_inside(torch.from_numpy(e.heatmap), mask):.2f}")
    return figure


def histories(models: Mapping[str, nn.Module], columns: Sequence[str]) -> Figure:
    """Columns of training histories against the epoch."""
    figure, [row] = panels(1, len(columns), 3.3, 2.7)
    for axes, column in zip(row, columns, strict=True):
        for label, model in models.items():
            values = read_run(model).history[column].dropna()
            axes.plot(values.index, values, "o-", markersize=3.5, label=label)
        axes.set(xlabel="epoch", title=column.replace("val_", "held-out ").replace("_", " "))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    plt.setp(row[-1].legend(loc="center left", bbox_to_anchor=(1, 0.5)).get_texts(), parse_math=False)
    return figure


def model_inputs(model: nn.Module, rows: Mapping[str, Images]) -> Figure:
    """Normalised batches as pictures, a row for each."""
    figure, grid = panels(len(rows), len(next(iter(rows.values()))), 1.7, 1.7)
    for row, (label, images) in zip(grid, rows.items(), strict=True):
        for column, pixels in enumerate(colours(model, images).permute(0, 2, 3, 1).cpu().numpy()):
            picture(row[column], pixels, row_label="" if column else label)
    return figure
