"""Greedy submodular search (paper A, 3.1), for a batch of images in step."""

import torch

from subreg_lib.attribution.paths import Path
from subreg_lib.attribution.picking import KEPT, REMOVED, DraftPicker, ExactPicker, Step, only
from subreg_lib.attribution.scores import ScoreWeights, consistency
from subreg_lib.attribution.views import Views
from subreg_lib.shapes import Labels

SEARCHES: dict[str, type[ExactPicker | DraftPicker]] = {"exact": ExactPicker, "draft": DraftPicker}


def greedy_search(
    views: Views,
    targets: Labels,
    weights: ScoreWeights = ScoreWeights(),  # noqa: B008 (frozen)
    *,
    search: str = "exact",
    stop_at: float | None = None,
    min_area: float = 0.0,
    max_area: float | None = None,
) -> list[Path]:
    """Order each image's regions by adding the one that gives the subset the highest score.

    With `stop_at`, a search ends once its consistency has reached that and its picks cover `min_area`.
    With `max_area`, it is abandoned once no further pick could keep it below that area.
    """
    batch, size = len(targets), views.regions[0].numel()
    exists, chosen = views.pixels > 0, torch.zeros_like(views.pixels, dtype=torch.bool)
    everyone = torch.arange(batch, device=targets.device)
    blank = consistency(views.logits(everyone[:1], chosen[:1]).expand(batch, -1), targets)
    whole = consistency(views.logits(everyone, exists), targets) if stop_at is None else blank * torch.nan

    picks, kept, removed = [], [blank], [whole]
    reached, picker = torch.zeros_like(exists[:, 0]), SEARCHES[search](views, weights)
    while True:
        area = (views.pixels * chosen).sum(1)
        candidates = exists & ~chosen
        going = ~(reached & (area >= min_area * size))
        if max_area is not None:
            going &= (candidates & (area[:, None] + views.pixels < max_area * size)).any(1)
        candidates &= going[:, None]
        if not candidates.any():
            break
        step = Step(views, targets, chosen, picker.weigh)
        winner = picker.best(step, candidates)
        # Only the deletion curve and the heat map need the winner's removed view.
        picker.finish(step, candidates, winner, winner.expand(2, -1, -1) if stop_at is None else only(KEPT, winner))
        chosen = chosen | winner
        picks.append(winner.int().argmax(1))
        kept.append(step.probability[KEPT, everyone, picks[-1]])
        removed.append(step.probability[REMOVED, everyone, picks[-1]])
        if stop_at is not None:
            reached |= kept[-1].double() >= stop_at

    order = torch.stack([everyone, *picks], 1)[:, 1:].cpu().numpy()
    kept_curve, removed_curve = (torch.stack(curve, 1).cpu().double().numpy() for curve in (kept, removed))
    regions = views.regions.cpu().numpy()
    return [
        Path(regions[i], order[i, :length], kept_curve[i, : length + 1], removed_curve[i, : length + 1])
        for i, length in enumerate(chosen.sum(1).tolist())
    ]
