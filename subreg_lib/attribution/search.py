"""Greedy submodular search (paper A, 3.1), for a batch of images in step."""

import torch
import torch.nn.functional as F
from torch import Tensor

from subreg_lib.attribution.paths import Path
from subreg_lib.attribution.scores import ScoreWeights, consistency
from subreg_lib.attribution.views import Views
from subreg_lib.models.runtime import check_finite
from subreg_lib.shapes import Keep, Labels

SEARCHES = ("exact",)


class _Step:
    """One greedy step's candidates, in (image, region) tables that fill as their views are run."""

    def __init__(self, views: Views, targets: Labels, chosen: Keep, weights: ScoreWeights, like: Tensor) -> None:
        self.views, self.targets, self.chosen, self.weights = views, targets, chosen, weights
        self.kept, self.removed = (like.new_full(chosen.shape, torch.nan) for _ in range(2))  # probabilities
        self.kept_score, self.removed_score = (like.new_zeros(chosen.shape) for _ in range(2))

    def run(self, candidates: Keep, *, kept: bool) -> None:
        """Run the kept or the removed view of those candidates that lack it."""
        probability, score = (self.kept, self.kept_score) if kept else (self.removed, self.removed_score)
        image, region = (candidates & probability.isnan()).nonzero(as_tuple=True)
        if len(image):
            subset = self.chosen[image].scatter(1, region[:, None], True)
            logits = self.views.logits(image, subset if kept else ~subset)
            check_finite(logits)
            weigh = self.weights.of_kept if kept else self.weights.of_removed
            probability[image, region] = consistency(logits, self.targets[image])
            score[image, region] = weigh(logits, self.targets[image])

    def best(self, candidates: Keep, guess: Tensor) -> Keep:
        """Each image's winner, one-hot. `guess` is a hint at the removed scores: it saves work and changes nothing."""
        if self.weights.needs_kept:
            self.run(candidates, kept=True)
        if self.weights.collaboration:
            if self.weights.needs_kept:
                # Collaboration is at most 1, so whoever cannot beat the favourite even then needs no removed view.
                favourite = _argmax(self.kept_score + guess, candidates)
                self.run(favourite, kept=False)
                to_beat = ((self.kept_score + self.removed_score) * favourite).sum(1, keepdim=True)
                candidates = candidates & (self.kept_score + self.weights.collaboration >= to_beat)
            self.run(candidates, kept=False)
        return _argmax(self.kept_score + self.removed_score, candidates)


def _argmax(scores: Tensor, allowed: Keep) -> Keep:
    """One-hot; the lowest index wins a tie, and a row with nothing allowed is empty."""
    return F.one_hot(scores.masked_fill(~allowed, -torch.inf).argmax(1), scores.shape[1]).bool() & allowed


def greedy_search(
    views: Views,
    targets: Labels,
    weights: ScoreWeights = ScoreWeights(),  # noqa: B008 (frozen)
    *,
    stop_at: float | None = None,
    min_area: float = 0.0,
    max_area: float | None = None,
) -> list[Path]:
    """Order each image's regions by adding the one that gives the subset the highest score.

    With `stop_at`, a search ends once its consistency has reached that and its picks cover `min_area`.
    With `max_area`, it is abandoned once no further pick could keep it below that area.
    """
    batch, count = views.pixels.shape
    size = views.regions[0].numel()
    exists, chosen = views.pixels > 0, torch.zeros_like(views.pixels, dtype=torch.bool)
    everyone = torch.arange(batch, device=targets.device)
    blank = consistency(views.logits(everyone[:1], chosen[:1]).expand(batch, -1), targets)
    whole = consistency(views.logits(everyone, exists), targets) if stop_at is None else blank * torch.nan

    picks, kept, removed = [], [blank], [whole]
    reached, guess = torch.zeros_like(exists[:, 0]), blank.new_zeros(batch, count)
    while True:
        area = (views.pixels * chosen).sum(1)
        candidates = exists & ~chosen
        going = ~(reached & (area >= min_area * size))
        if max_area is not None:
            going &= (candidates & (area[:, None] + views.pixels < max_area * size)).any(1)
        candidates &= going[:, None]
        if not candidates.any():
            break
        step = _Step(views, targets, chosen, weights, blank)
        winner = step.best(candidates, guess)
        step.run(winner, kept=True)
        if stop_at is None:  # the deletion curve and the heat map need it
            step.run(winner, kept=False)
        guess = torch.where(step.removed.isnan(), guess, step.removed_score)
        chosen = chosen | winner
        picks.append(winner.int().argmax(1))
        kept.append(step.kept[everyone, picks[-1]])
        removed.append(step.removed[everyone, picks[-1]])
        if stop_at is not None:
            reached |= kept[-1].double() >= stop_at

    order = torch.stack([everyone, *picks], 1)[:, 1:].cpu().numpy()
    kept_curve, removed_curve = (torch.stack(curve, 1).cpu().double().numpy() for curve in (kept, removed))
    regions = views.regions.cpu().numpy()
    return [
        Path(regions[i], order[i, :length], kept_curve[i, : length + 1], removed_curve[i, : length + 1])
        for i, length in enumerate(chosen.sum(1).tolist())
    ]
