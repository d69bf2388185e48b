"""Estimates of every candidate's score for the price of about three forward passes (docs/methods.md derives them).

A candidate differs from the current view in the few tokens that its region touches. Only those are pushed through
the blocks, and their new keys and values change the other tokens' attention, to first order in the score.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from subreg_lib.attribution.views import Views
from subreg_lib.models import vit
from subreg_lib.models.runtime import at_least_float32
from subreg_lib.models.towers import Tower
from subreg_lib.shapes import Heads, Keep, Labels, Logits, Scores, Tokens

MAX_REGIONS_A_PATCH = 16  # on average; memory grows with its square


class _Attention(NamedTuple):
    q: Heads
    k: Heads
    v: Heads
    output: Heads


def _touches(views: Views, tower: Tower) -> Tensor:
    """(image, patch, region): whether the patch holds any pixel of the region."""
    (height, width), (rows, columns) = tower.patch, tower.grid
    regions = views.regions[:, : rows * height, : columns * width]  # the embedding drops what is left over
    y, x = (torch.arange(n, device=regions.device) for n in regions.shape[1:])
    count = views.pixels.shape[1]
    cell = ((y[:, None] // height * columns + x // width) * count + regions).flatten(1)
    empty = cell.new_zeros(len(cell), rows * columns * count, dtype=torch.bool)
    return empty.scatter(1, cell, True).unflatten(1, (-1, count))


def _colours(touches: Tensor) -> Tensor:
    """(image, region): regions that share a patch differ, so that one embedding can toggle all those of a colour."""
    colours = torch.zeros_like(touches[:, 0], dtype=torch.long)
    if touches.sum(2).max() > 1:
        clash = (touches.mT.float() @ touches.float()).bool()
        for region in range(1, colours.shape[1]):
            taken = torch.zeros_like(colours).scatter_add(1, colours[:, :region], clash[:, region, :region].long())
            colours[:, region] = taken.bool().int().argmin(1)
    return colours


def _true_first(mask: Tensor) -> Tensor:
    """Each row's true indices, padded with false ones to a multiple of 8: a CPU builds kernels for each new shape."""
    return (~mask).argsort(dim=1, stable=True)[:, : 8 * math.ceil(max(1, int(mask.sum(1).max())) / 8)]


class Draft:
    """Its tables of patches and regions are on the host, so that a draft never waits for the device.

    It is cheaper and rougher without the gradients of the first blocks, a `skipped` share of them.
    """

    def __init__(self, views: Views, tower: Tower, skipped: float = 0.0) -> None:
        self.views, self.tower, self.touches = views, tower, _touches(views, tower).cpu()
        self.crowding = float(self.touches.sum(2).float().mean(1).max())
        self.chunk = max(1, int(views.graph_chunk / max(1, self.crowding)))
        self.blocks = [layer for layer in tower.layers if not vit.is_prompt(layer)]
        self.skipped = int(skipped * len(self.blocks))

    @classmethod
    def of(cls, views: Views, skipped: float = 0.0) -> Draft | None:
        """None where the model is no ViT, or its patches are too crowded."""
        draft = cls(views, views.tower, skipped) if views.tower else None
        return draft if draft and draft.crowding <= MAX_REGIONS_A_PATCH else None

    @cached_property
    def colours(self) -> Tensor:
        return _colours(self.touches)

    def gains(
        self, image: Tensor, keep: Keep, candidates: Keep, score: Callable[[Logits], Scores]
    ) -> tuple[Logits, Tensor]:
        """The views' real logits, and (view, region) estimates of how `score` changes when a candidate is toggled."""
        views, tower, first_patch = self.views, self.tower, self.tower.prefix + self.tower.prompts
        targets = views.targets[views.send(image)]
        logits, attention, gradients, last = self._run(views.tokens(image, keep), targets, score)

        # A slot is one patch of one candidate. All of a view's slots go through the blocks as one sequence.
        columns = _true_first(candidates)
        touches = (self.touches[image] & candidates[:, None]).take_along_dim(columns[:, None], 2)
        slots = _true_first(touches.flatten(1))
        patch, column = slots // columns.shape[1], slots % columns.shape[1]
        colours = self.colours[image]
        toggled = torch.stack([views.tokens(image, keep ^ (colours == c)) for c in range(int(colours.max()) + 1)])
        tables = colours.gather(1, columns.gather(1, column)), columns, touches, slots, patch, column
        colour, columns, touches, slots, patch, column = map(views.send, tables)
        owner = F.one_hot(column, columns.shape[1]) * touches.flatten(1).gather(1, slots)[..., None]
        view = torch.arange(len(image), device=patch.device)[:, None]
        x = toggled[colour, view, tower.prefix + patch]

        # (view, key, candidate): -1 for the old keys that a candidate replaces, +1 for its new ones.
        owner, replaced = owner.to(x.dtype), F.pad(touches, (0, 0, first_patch, 0)).to(x.dtype)
        change = torch.cat([-replaced, owner], 1)
        visible = owner @ change.mT
        visible[..., : replaced.shape[1]] += 1
        mask = visible.log()[:, None]

        gains = logits.new_zeros(columns.shape)
        with views.net.fixed_weights():
            for block, base, gradient in zip(self.blocks, attention, gradients, strict=False):
                q, k, v = vit.before_attention(block, x)
                k, v = torch.cat([base.k, k], 2), torch.cat([base.v, v], 2)
                if gradient is not None:
                    effect = _effect_on_queries(base, gradient, k, v, change)
                    gains += (effect * (1 - replaced[:, : effect.shape[1]])).sum(1)
                if base.q.shape == base.k.shape:  # otherwise the head reads no patch, and the slots are done
                    x = vit.after_attention(block, x, vit.attend(q, k, v, mask))
        if not tower.token_head:
            at = view, first_patch + patch
            gains += (((x - last[at]) * gradients[-1][at]).sum(2, keepdim=True) * owner).sum(1)
        return logits, gains.new_zeros(keep.shape).scatter(1, columns, gains)

    def _run(
        self, x: Tokens, targets: Labels, score: Callable[[Logits], Scores]
    ) -> tuple[Logits, list[_Attention], list[Any], Tokens]:
        """A real pass: logits, each block's attention, the score's gradients there and at the last output, and that."""
        tower, blocks, skipped, attention = self.tower, self.blocks, self.skipped, []
        with torch.no_grad(), self.views.net.fixed_weights():
            for layer in tower.layers:
                if vit.is_prompt(layer):
                    x = layer(x)
                    continue
                q, k, v = vit.before_attention(layer, x)
                if layer is blocks[-1] and tower.token_head:
                    x, q = x[:, : tower.prefix], q[:, :, : tower.prefix]
                output = vit.attend(q, k, v)
                if layer is blocks[skipped]:
                    torch.set_grad_enabled(True)  # until this `with` ends
                    output.requires_grad_()
                attention.append(_Attention(q, k, v, output))
                x = last = vit.after_attention(layer, x, output)
            logits = self.views.net.for_targets(tower.head(x), targets)
            gradients = torch.autograd.grad(score(logits).sum(), [*(a.output for a in attention[skipped:]), last])
        return logits.detach(), attention, [*[None] * skipped, *gradients], last


def _effect_on_queries(base: _Attention, gradient: Heads, k: Heads, v: Heads, change: Tensor) -> Tensor:
    """(view, query, candidate): gradient . (the query's attention output with the candidate's keys - without)."""
    weight = ((base.q * k.shape[-1] ** -0.5) @ k.mT).softmax(-1)  # (view, head, query, key)
    old = at_least_float32(weight[..., : base.k.shape[2]].sum(-1, keepdim=True))
    # The dot product with the gradient comes first, so nothing of the model's width is formed for a candidate.
    mass, value = (
        at_least_float32(w.flatten(1, 2) @ change).unflatten(1, w.shape[1:3])
        for w in (weight, (gradient @ v.mT).mul_(weight))
    )
    before = at_least_float32(gradient * base.output).sum(-1, keepdim=True)
    return ((value - before * mass) / (old + mass).maximum(1e-3 * old + 1e-30)).sum(1)
