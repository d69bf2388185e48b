"""A stamp is a fine detail that comes back in picture after picture, as a watermark does and a wing does not."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fft import irfft2, rfft2

from subreg_lib.attribution.patches import GRID, pixels_of
from subreg_lib.shapes import Images

SIDE, REFERENCES = 128, 12  # pictures are compared at up to this size, with this many of their class and of others
STAMPED = 0.16  # a cell holds a stamp if it repeats by more than this
MOST = 12  # cells, as for a border; a picture that repeats in more is a copy or a fixed scene
EDGE, SAME = 0.25, 0.1  # a stamp's edge, as a share of its strongest; and equal colours, in standard deviations


class Stamps(NamedTuple):
    masks: Tensor  # (picture, 1, height, width); all empty unless half of the pictures have a stamp
    repeat: float  # the mean over the pictures, of the cell that repeats most


def _detail(images: Images) -> Images:
    """Smooth areas, such as skies, would all match."""
    return images - F.avg_pool2d(images, 5, 1, 2, count_include_pad=False)


def matches(donors: Images, cell: Tensor, pictures: Images) -> tuple[Tensor, Tensor]:
    """(donor, picture): the best correlation of a donor's detail in `cell` with any place in the picture, and how far
    away that place is, as a flat index."""
    stamps, ground = _detail(donors.mean(1)) * cell, _detail(pictures.mean(1))
    spectra, size = rfft2(ground), cell.shape
    norms = irfft2(rfft2(ground.square()) * rfft2(cell.float()).conj(), size).clamp(min=0).sqrt()
    each = (irfft2(spectra * rfft2(stamp).conj(), size) / (stamp.norm() * norms + 1e-2) for stamp in stamps)
    best, where = map(torch.stack, zip(*(every.flatten(1).max(1) for every in each), strict=True))
    return best, where


def _strong(edges: Tensor) -> Tensor:
    """Of (picture, height, width)."""
    return edges > (EDGE * edges.amax((1, 2), keepdim=True)).clamp(min=SAME)


def _shared(details: Images) -> Tensor:
    """(height, width): the detail that three quarters of the pictures have in one place."""
    return torch.maximum(details.quantile(0.25, 0), -details.quantile(0.75, 0)).amax(0)


def _grown(masks: Tensor, pixels: int) -> Tensor:
    return F.max_pool2d(masks.float(), 2 * pixels + 1, 1, pixels).bool()


def find_stamps(pictures: Images, others: Images) -> Stamps:
    """What the `pictures` of one class share, and `others` lack.

    A cell's *repeat* is how much better it matches somewhere in the class's pictures than in the others. Lining up
    those matches shows which of its pixels are the stamp: they agree, and the pictures behind them do not.
    """
    size, both = pictures.shape[-2:], torch.cat([pictures, others[:REFERENCES]]).float()
    if max(size) > SIDE:
        both = F.interpolate(both, scale_factor=SIDE / max(size), mode="bilinear", antialias=True)
    own, rest = (both / (both.std() + 1e-6)).tensor_split([len(pictures)])
    references, (height, width) = own[:REFERENCES], own.shape[-2:]
    layers = torch.cat([_detail(references.mean(1, keepdim=True)), references], 1)
    each = torch.arange(len(references), device=own.device)[:, None]
    compared = torch.cat([references, rest])
    itself = torch.eye(len(own), len(references), dtype=torch.bool, device=own.device)

    repeats, edges, same = [], torch.zeros_like(own[:, 0]), torch.zeros_like(own[:, 0], dtype=torch.bool)
    for cell in pixels_of(own, torch.eye(GRID**2, dtype=torch.bool, device=own.device))[:, 0]:
        best, where = matches(own, cell, compared)
        within = best[:, : len(references)].masked_fill(itself, torch.nan).nanmean(1)
        repeats.append(within - best[:, len(references) :].mean(1))
        y, x = _grown(cell[None], height // GRID // 2)[0].nonzero().T  # the rest of a word may lie in the next cell
        for i in (repeats[-1] > STAMPED).nonzero()[:, 0].tolist():
            move = where[i, : len(references), None]
            lined_up = layers[each, :, (y + move // width) % height, (x + move) % width]  # (reference, pixel, layer)
            edges[i, y, x] = edges[i, y, x].maximum(lined_up[..., 0].median(0).values.abs())
            same[i, y, x] |= (lined_up[..., 1:] - own[i, :, y, x].T).abs().amax(2).median(0).values < SAME

    table = torch.stack(repeats, 1)
    cells = (table > STAMPED).sum(1)
    marked = (cells > 0) & (cells <= MOST)
    masks = torch.zeros_like(same)
    if marked.float().mean() >= 0.5:
        # A stamp that never moves needs no lining up, and so shows in cells where it is faint.
        fixed = _shared(_detail(own[marked])) - _shared(_detail(rest)).clamp(min=0)
        same |= (own[marked] - own[marked].median(0).values).abs().amax(1).quantile(0.75, 0) < SAME
        outline = _strong(edges) & marked[:, None, None] | _strong(fixed[None])
        masks = _grown(outline | same & _grown(outline, 6), 2)
    return Stamps(F.interpolate(masks[:, None].float(), size).bool(), float(table.amax(1).mean()))


def erase(images: Images, holes: Tensor) -> Images:
    """Fill the holes smoothly from around them, coarse to fine."""
    if images.shape[-2:] == (1, 1):
        return images
    sums, shares = (F.avg_pool2d(x, 2, ceil_mode=True) for x in (images * ~holes, (~holes).to(images)))
    coarse = erase(sums / shares.clamp(min=1e-3), shares == 0)
    return F.interpolate(coarse, images.shape[-2:], mode="bilinear").where(holes, images)
