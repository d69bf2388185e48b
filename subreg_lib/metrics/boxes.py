"""How much of a map lies on the object."""

import math

import torch
from torch import Tensor

ZOOM_IN = 0.75


def box_mask(boxes: Tensor, size: tuple[int, ...], scale: float = 1.0) -> Tensor:
    """The share of each pixel inside any of the (x0, y0, x1, y1) boxes, each scaled about its centre."""
    centre, half = (boxes[:, :2] + boxes[:, 2:]) / 2, scale * (boxes[:, 2:] - boxes[:, :2]) / 2

    def cover(axis: int, length: int) -> Tensor:
        edges = torch.arange(length + 1.0).clamp((centre - half)[:, axis, None], (centre + half)[:, axis, None])
        return edges.diff()

    masks = cover(1, size[0])[:, :, None] * cover(0, size[1])[:, None, :]
    return masks.amax(0) if len(boxes) else torch.zeros(size)


def energy_inside(heatmap: Tensor, mask: Tensor) -> float:
    """The share of the non-negative map under the mask; NaN if that is empty. An all-zero map counts as uniform."""
    if not mask.any():
        return math.nan
    heat = heatmap.double().clamp(min=0)
    return float((heat * mask).sum() / heat.sum() if heat.any() else mask.double().mean())


def pointing_game(heatmap: Tensor, mask: Tensor, *, lenient: bool = False) -> float:
    """The share of the map's peak that is under the mask, or if `lenient` whether any of it is."""
    if not mask.any():
        return math.nan
    inside = mask[heatmap == heatmap.max()]
    return float(inside.any() if lenient else inside.double().mean())


def box_scores(heatmap: Tensor, boxes: Tensor, *, lenient: bool = False) -> dict[str, float]:
    """Paper A's pointing game and EPG, and paper B's content heatmaps (4.5). Base CH is EPG under another name."""
    mask = box_mask(boxes, heatmap.shape)
    inside = energy_inside(heatmap, mask)
    return {
        "pointing_game": pointing_game(heatmap, mask, lenient=lenient),
        "epg": inside,
        "base_ch": inside,
        "reverse_ch": 1 - inside,
        "zoom_in_ch": energy_inside(heatmap, box_mask(boxes, heatmap.shape, ZOOM_IN)),
        "empty_map": float(not (heatmap > 0).any()),
    }
