"""Estimates of every candidate's score for the price of about three forward passes (docs/methods.md derives them).

A candidate differs from the current view in the few tokens that its region touches. Only those are pushed through
the blocks, and their new keys and values change the other tokens' attention, to first order in the score.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from subreg_lib.attribution.views import Views
from subreg_lib.models import vit
from subreg_lib.models.runtime import Classifier, at_least_float32
from subreg_lib.shapes import Heads, Keep, Labels, Logits, Scores, Tokens

MAX_REGIONS_A_PATCH = 16  # on average; memory grows with its square
SKIPPED_DEPTH = 1 / 4  # the first blocks' gradients are too noisy to help


class _Attention(NamedTuple):
    q: Heads
    k: Heads
    v: Heads
    output: Heads


def _touches(views: Views) -> Tensor:
    """(image, patch, region): whether the patch holds any pixel of the region."""
    embed = views.net.model.patch_embed
    (height, width), (rows, columns) = embed.patch_size, embed.dynamic_feat_size(views.regions.shape[1:])
    regions = views.regions[:, : rows * height, : columns * width]  # the embedding drops what is left over
    y, x = (torch.arange(n, device=regions.device) for n in regions.shape[1:])
    count = views.pixels.shape[1]
    cell = ((y[:, None] // height * columns + x // width) * count + regions).flatten(1)
    empty = cell.new_zeros(len(cell), rows * columns * count, dtype=torch.bool)
    return empty.scatter(1, cell, True).unflatten(1, (-1, count))


def _colours(touches: Tensor) -> Tensor:
    """(image, region): regions that share a patch differ, so that one embedding can toggle all those of a colour."""
    colours = torch.zeros_like(touches[:, 0], dtype=torch.long, device="cpu")
    if touches.sum(2).max() > 1:
        clash = (touches.mT.float() @ touches.float()).bool().cpu()
        for region in range(1, colours.shape[1]):
            taken = torch.zeros_like(colours).scatter_add(1, colours[:, :region], clash[:, region, :region].long())
            colours[:, region] = taken.bool().int().argmin(1)
    return colours.to(touches.device)


def _true_first(mask: Tensor) -> Tensor:
    """Each row's true indices, padded with false ones to a multiple of 8: a CPU builds kernels for each new shape."""
    return (~mask).argsort(dim=1, stable=True)[:, : 8 * math.ceil(max(1, int(mask.sum(1).max())) / 8)]


def check_draftable(net: Classifier) -> None:
    if not net.stock:
        raise ValueError(
            f"search='draft' needs a timm VisionTransformer with its own blocks and no hooks, which this "
            f"{type(net.model).__name__} is not. Use search='exact', which takes any classifier."
        )


class Draft:
    def __init__(self, views: Views) -> None:
        check_draftable(views.net)
        self.views, self.model, self.touches = views, views.net.model, _touches(views)
        crowding = float(self.touches.sum(2).float().mean(1).max())
        if crowding > MAX_REGIONS_A_PATCH:
            raise ValueError(
                f"search='draft' takes at most {MAX_REGIONS_A_PATCH} regions to a patch, and these average "
                f"{crowding:.0f}. Use larger regions, or search='exact'."
            )
        self.chunk = max(1, int(views.graph_chunk / max(1, crowding)))
        self.colours = _colours(self.touches)
        self.palette = int(self.colours.max()) + 1
        self.patches = vit.layout(self.model, views.images).patches

    def gains(
        self, image: Tensor, keep: Keep, candidates: Keep, score: Callable[[Logits], Scores]
    ) -> tuple[Logits, Tensor]:
        """The views' real logits, and (view, region) estimates of how `score` changes when a candidate is toggled."""
        logits, attention, gradients, last = self._run(self.views.tokens(image, keep), self.views.targets[image], score)

        # A slot is one patch of one candidate. All of a view's slots go through the blocks as one sequence.
        columns = _true_first(candidates)
        touches = (self.touches[image] & candidates[:, None]).take_along_dim(columns[:, None], 2)
        slots = _true_first(touches.flatten(1))
        patch, column = slots // columns.shape[1], slots % columns.shape[1]
        owner = F.one_hot(column, columns.shape[1]) * touches.flatten(1).gather(1, slots)[..., None]
        view = torch.arange(len(image), device=image.device)[:, None]
        toggled = torch.stack(
            [self.views.tokens(image, keep ^ (self.colours[image] == c)) for c in range(self.palette)]
        )
        x = toggled[self.colours[image[:, None], columns.gather(1, column)], view, self.model.num_prefix_tokens + patch]

        # (view, key, candidate): -1 for the old keys that a candidate replaces, +1 for its new ones.
        owner, replaced = owner.to(x.dtype), F.pad(touches, (0, 0, self.patches.start, 0)).to(x.dtype)
        change = torch.cat([-replaced, owner], 1)
        visible = owner @ change.mT
        visible[..., : replaced.shape[1]] += 1
        mask = visible.log()[:, None]

        gains = logits.new_zeros(columns.shape)
        for block, base, gradient in zip(vit.blocks(self.model), attention, gradients, strict=False):
            q, k, v = vit.before_attention(block, x)
            k, v = torch.cat([base.k, k], 2), torch.cat([base.v, v], 2)
            if gradient is not None:
                effect = _effect_on_queries(base, gradient, k, v, change)
                gains += (effect * (1 - replaced[:, : effect.shape[1]])).sum(1)
            if base.q.shape == base.k.shape:  # otherwise the head reads no patch, and the slots are done
                x = vit.after_attention(block, x, vit.attend(q, k, v, mask))
        if not vit.has_token_head(self.model):
            at = view, self.patches.start + patch
            gains += (((x - last[at]) * gradients[-1][at]).sum(2, keepdim=True) * owner).sum(1)
        return logits, torch.zeros_like(keep, dtype=gains.dtype).scatter(1, columns, gains)

    def _run(
        self, x: Tokens, targets: Labels, score: Callable[[Logits], Scores]
    ) -> tuple[Logits, list[_Attention], list[Any], Tokens]:
        """A real pass: logits, each block's attention, the score's gradients there and at the last output, and that."""
        net, blocks, attention = self.views.net, vit.blocks(self.model), []
        skipped = int(SKIPPED_DEPTH * len(blocks))
        with torch.no_grad():
            for layer in self.model.blocks:
                if layer not in blocks:
                    x = layer(x)
                    continue
                q, k, v = vit.before_attention(layer, x)
                if layer is blocks[-1] and vit.has_token_head(self.model):
                    x, q = x[:, : self.model.num_prefix_tokens], q[:, :, : self.model.num_prefix_tokens]
                output = vit.attend(q, k, v)
                if layer is blocks[skipped]:
                    torch.set_grad_enabled(True)  # until this `with` ends
                    output.requires_grad_()
                attention.append(_Attention(q, k, v, output))
                x = last = vit.after_attention(layer, x, output)
            logits = net.for_targets(net.as_logits(self.model.forward_head(self.model.norm(x))), targets)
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
