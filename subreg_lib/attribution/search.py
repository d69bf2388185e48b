"""Greedy submodular search (paper A, 3.1), for a batch of images in step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from subreg_lib.attribution.draft import Draft
from subreg_lib.attribution.paths import SearchPath
from subreg_lib.attribution.picking import KEPT, REMOVED, DraftPicker, ExactPicker, Step, only
from subreg_lib.attribution.regions import Fill, Regions, label_maps
from subreg_lib.attribution.scores import ScoreWeights, consistency
from subreg_lib.attribution.stale import StalePicker
from subreg_lib.attribution.views import Views
from subreg_lib.checks import check_choice, check_range
from subreg_lib.models.runtime import check_finite
from subreg_lib.shapes import Images, LabelMaps

KINDS = ("exact", "draft")


@dataclass(frozen=True, eq=False)
class Search:
    """The search's settings. `explain`, `evaluate` and the losses take one as `search=`, or its fields as keywords."""

    kind: str = "exact"
    regions: Regions = "grid"
    grid: int | None = None
    fill: Fill = "black"  # the hidden pixel
    weights: Sequence[float] = (1.0, 1.0, 1.0)  # of consistency, confidence and collaboration
    threshold: float = 0.7  # paper A's tau_cons: the probability that completes the selection
    early_stop: bool = False  # end at the selection

    def __post_init__(self) -> None:
        check_choice("search", self.kind, KINDS)
        check_range("threshold", self.threshold, 0, 1)
        ScoreWeights(*self.weights)

    @classmethod
    def of(cls, search: Search | str, **fields: Any) -> Search:
        """From a Search or the name of a kind, with these fields changed."""
        return replace(search if isinstance(search, Search) else cls(search), **fields)

    def cut(self, model: nn.Module, images: Images) -> LabelMaps:
        return label_maps(model, images, self.regions, self.grid)

    def __str__(self) -> str:
        return self.kind + ", early stop" * self.early_stop


def picker_for(views: Views, search: Search) -> ExactPicker | DraftPicker | StalePicker:
    """What finds each step's winner. A drafted search takes the best estimates that the model allows."""
    weights = ScoreWeights(*search.weights)
    if search.kind == "exact":
        return ExactPicker(views, weights)
    return DraftPicker(draft, weights) if (draft := Draft.of(views)) else StalePicker(views, weights)


def greedy_search(
    views: Views, search: Search, *, min_area: float = 0.0, max_area: float | None = None, deletion: bool = True
) -> list[SearchPath]:
    """Order each image's regions by adding the one that gives the subset the highest score.

    An early stop waits until the picks also cover `min_area`. With `max_area`, a search is abandoned once no further
    pick could keep it below that area. Without `deletion`, a path may lack that curve, and so has no heat map.
    """
    size, everyone, pixels = views.regions[0].numel(), torch.arange(len(views.targets)), views.pixels.cpu()
    exists, chosen = pixels > 0, torch.zeros_like(pixels, dtype=torch.bool)
    blank = consistency(views.blank(), views.targets).cpu()

    picks, hidden, kept, removed = [], [chosen], [blank], [blank * torch.nan]
    reached, picker = torch.zeros_like(exists[:, 0]), picker_for(views, search)
    while True:
        area = (pixels * chosen).sum(1)
        candidates = exists & ~chosen
        going = ~(reached & (area >= min_area * size))
        if max_area is not None:
            going &= (candidates & (area[:, None] + pixels < max_area * size)).any(1)
        candidates &= going[:, None]
        if not candidates.any():
            break
        step = Step(views, chosen, picker.weigh)
        winner = picker.best(step, candidates)
        step.run(only(KEPT, winner))
        picker.learn(step, winner)
        chosen = chosen | winner
        picks.append(winner.int().argmax(1))
        hidden.append(chosen)
        kept.append(step.probability[KEPT, everyone, picks[-1]])
        removed.append(step.probability[REMOVED, everyone, picks[-1]])
        if search.early_stop:
            reached |= kept[-1].double() >= search.threshold

    curves, lengths = torch.stack([torch.stack(kept, 1), torch.stack(removed, 1)]).double(), chosen.sum(1)
    if deletion:  # The removed views that no pick depended on have waited until now, since one large batch is faster.
        image, picked = (curves[REMOVED].isnan() & (torch.arange(len(kept)) <= lengths[:, None])).nonzero().T
        logits = views.logits(image, ~torch.stack(hidden)[picked, image])
        check_finite(logits)
        curves[REMOVED, image, picked] = consistency(logits, views.targets[views.send(image)]).cpu().double()
    order, regions = torch.stack([everyone, *picks], 1)[:, 1:].numpy(), views.unmoved_regions.cpu().numpy()
    return [
        SearchPath(regions[i], order[i, :length], *curves[:, i, : length + 1].numpy())
        for i, length in enumerate(lengths.tolist())
    ]
