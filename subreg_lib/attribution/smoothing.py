"""Smoothing: a map depends on where the grid happens to fall, and a mean over moved copies takes that out."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch.quasirandom import SobolEngine
from torchvision.transforms.v2.functional import gaussian_blur

from subreg_lib.attribution.dense import correlations
from subreg_lib.attribution.draft import Draft
from subreg_lib.attribution.paths import SearchPath, heatmaps
from subreg_lib.attribution.picking import KEPT, DraftPicker, table
from subreg_lib.attribution.scores import LOOK_AHEAD, ScoreWeights
from subreg_lib.attribution.search import Search, greedy_search
from subreg_lib.attribution.views import Views
from subreg_lib.shapes import Images, Labels, Maps, Scores
from subreg_lib.transforms import FLIP, Transform

MAX_COPIES = 256
MAX_ZOOM = 0.15  # as a logarithm
STOP, AREA = 0.85, 0.45  # a copy's search ends at this probability or area, since later picks get little heat
ROUNDS = 7  # of a drafted copy's search, to reach that area
SKIPPED = 1 / 4  # of the blocks, whose gradients its drafts do without


def moves(copies: int, cells: int) -> list[Transform]:
    """Shifts of up to half a cell, and zooms. A Sobol sequence spreads them evenly, and is the same every time."""
    draws = (2 * SobolEngine(3, scramble=True, seed=0).draw(copies) - 1).tolist()
    return [
        Transform.affine("copy", shift=(x / cells / 2, y / cells / 2), zoom=math.exp(MAX_ZOOM * z)) for x, y, z in draws
    ]


def smoothed(
    explain: Callable[[Images, Labels], Maps],
    images: Images,
    targets: Labels,
    mirrorable: torch.Tensor,
    copies: int,
    cells: int,
) -> tuple[Maps, Scores]:
    """mean_k t_k^-1(map(t_k(x))), and the correlation between that mean's two halves.

    `explain` gets all the copies as one batch, copy by copy. Every other copy of a `mirrorable` image is flipped too.
    """
    transforms = moves(copies, cells)
    flipped = (torch.arange(copies)[:, None] % 2 == 1) & mirrorable.cpu()  # (copy, image)

    def mirror(x: Images, chosen: torch.Tensor) -> Images:
        return torch.where(chosen.to(x.device)[:, None, None, None], FLIP(x), x)

    moved = [move(mirror(images, chosen)) for move, chosen in zip(transforms, flipped, strict=True)]
    maps = explain(torch.cat(moved), targets.repeat(copies)).unflatten(0, (copies, -1))
    each = zip(transforms, maps[:, :, None], flipped, strict=True)
    back = torch.stack([mirror(move.back(own), chosen)[:, 0] for move, own, chosen in each])
    half = torch.arange(copies) // min(2, copies - 1) % 2 == 0  # in pairs, so that both halves have flipped copies
    return back.mean(0), correlations(back[half].mean(0), back[~half].mean(0)).diagonal()


def search_maps(views: Views, search: Search, cells: int) -> Maps:
    """The copies' heat maps, blurred by a quarter of a cell: where a cell's edge falls says nothing."""
    if search.kind == "draft" and (draft := Draft.of(views, SKIPPED)):
        paths = rough_search(draft, search)
    else:
        paths = greedy_search(views, replace(search, threshold=STOP, early_stop=True), max_area=AREA)
    sigma = min(views.images.shape[-2:]) / cells / 4
    return gaussian_blur(heatmaps(paths), 2 * int(3 * sigma) + 1, sigma)


def rough_search(draft: Draft, search: Search) -> list[SearchPath]:
    """A mean forgives each copy's errors. So one draft serves several picks, and no estimate is checked."""
    views, pixels = draft.views, draft.views.pixels.cpu()
    picker, exists = DraftPicker(draft, ScoreWeights(*search.weights), LOOK_AHEAD), pixels > 0
    stride, size = max(1, round(AREA * int(exists.sum(1).min()) / ROUNDS)), views.regions[0].numel()
    chosen, going, picks, curves = torch.zeros_like(exists), torch.ones_like(exists[:, 0]), [], []
    while going.any():
        both = going.expand(2, -1)  # the kept and the removed view of each copy that goes on
        curves.append(table(views, 2)[..., 0].masked_scatter(both, picker.redraft(both, chosen, exists & ~chosen)))
        done = (curves[-1][KEPT] >= STOP) | ((pixels * chosen).sum(1) >= AREA * size)
        going = going & ~(done & chosen.any(1))
        picks.append(picker.gain.sum(0).masked_fill(chosen | ~exists, -torch.inf).topk(stride).indices)
        chosen = torch.where(going[:, None], chosen.scatter(1, picks[-1], True), chosen)

    order, measured, paths = torch.cat(picks, 1).numpy(), torch.stack(curves, 2).double().numpy(), []
    for i, (regions, length) in enumerate(zip(views.regions.cpu().numpy(), chosen.sum(1).tolist(), strict=True)):
        # The curves were measured after each round, and are taken as straight in between.
        kept, removed = (np.interp(np.arange(length + 1) / stride, range(len(curves)), side[i]) for side in measured)
        paths.append(SearchPath(regions, order[i, :length], kept, removed))
    return paths
