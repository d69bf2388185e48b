"""One step of the search: finding each image's best candidate, exactly or from a ViT's draft.

The tables of a step are on the host. So the search waits for the device once for each batch of views that it runs.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from subreg_lib.attribution.draft import Draft
from subreg_lib.attribution.scores import ScoreWeights, consistency
from subreg_lib.attribution.views import Views
from subreg_lib.models.runtime import at_least_float32, check_finite
from subreg_lib.shapes import Keep, Logits, Scores, Sides

KEPT, REMOVED = 0, 1  # the two sides of a candidate: the subset shown alone, and the subset hidden

# How a drafted search spends its passes; DraftPicker's methods give each its formula. These three are scores:
TOLERANCE, SURPRISE, DRIFT = 0.012, 0.12, 0.015
MAX_AGE = 4  # picks that one draft may serve
MINOR = 1 / 4
SHORTLIST, LONG_LIST = 3, 12
type Weigh = Callable[..., Scores]


def only(side: int, mask: Keep) -> Sides:
    return torch.stack([mask & (side == KEPT), mask & (side == REMOVED)])


def best_of(scores: Tensor, allowed: Keep) -> Keep:
    """One-hot; the lowest index wins a tie, and a row with nothing allowed is empty."""
    return F.one_hot(scores.masked_fill(~allowed, -torch.inf).argmax(1), scores.shape[1]).bool() & allowed


def places(scores: Tensor, allowed: Keep) -> Tensor:
    """Each entry's place in its row, from 0 for the best that is allowed."""
    return scores.masked_fill(~allowed, -torch.inf).argsort(dim=1, descending=True, stable=True).argsort(1)


def _or(values: Tensor, fallback: Tensor) -> Tensor:
    return torch.where(values.isnan(), fallback, values)


def table(views: Views, *leading: int) -> Tensor:
    """Zeros of shape (*leading, image, region) on the host, in the logits' type."""
    return at_least_float32(torch.zeros(*leading, *views.pixels.shape, dtype=views.net.dtype))


def measure(views: Views, weigh: Weigh, side: Tensor, image: Tensor, logits: Logits, *more: Tensor) -> Tensor:
    """On the host, a column for each view: its probability, its score, and any `more` rows."""
    targets, removed = views.targets[views.send(image)], views.send(side == REMOVED)
    rows = logits.abs().amax(1), consistency(logits, targets), weigh(logits, targets, removed)
    found = torch.cat([torch.stack(rows), *more]).cpu()
    check_finite(found[0])
    return found[1:]


class Step:
    """The candidates' real results, in (side, image, region) tables that are NaN until a view has been run."""

    def __init__(self, views: Views, chosen: Keep, weigh: Weigh) -> None:
        self.views, self.chosen, self.weigh = views, chosen, weigh
        self.probability, self.score = table(views, 2, 2) * torch.nan

    def run(self, wanted: Sides) -> None:
        """Run those of the wanted views that are still missing."""
        side, image, region = index = (wanted & self.score.isnan()).nonzero(as_tuple=True)
        if len(image):
            subset = self.chosen[image].scatter(1, region[:, None], True)
            logits = self.views.logits(image, subset ^ (side[:, None] == REMOVED))
            self.probability[index], self.score[index] = measure(self.views, self.weigh, side, image, logits)


class ExactPicker:
    """Scores every candidate that could win."""

    def __init__(self, views: Views, weights: ScoreWeights) -> None:
        self.weights, self.weigh = weights, weights.of_views
        self.guess = table(views)  # at the removed scores: it saves work and changes nothing

    def best(self, step: Step, candidates: Keep) -> Keep:
        if self.weights.needs_kept:
            step.run(only(KEPT, candidates))
        if self.weights.collaboration:
            if self.weights.needs_kept:
                # Collaboration is at most 1, so whoever cannot beat the favourite even then needs no removed view.
                favourite = best_of(step.score[KEPT] + self.guess, candidates)
                step.run(only(REMOVED, favourite))
                to_beat = (step.score.nansum(0) * favourite).sum(1, keepdim=True)
                candidates = candidates & (step.score[KEPT] + self.weights.collaboration >= to_beat)
            step.run(only(REMOVED, candidates))
        return best_of(step.score.nansum(0), candidates)

    def finish(self, step: Step, candidates: Keep, winner: Keep, wanted: Sides) -> None:
        step.run(wanted)
        self.guess = _or(step.score[REMOVED], self.guess)


class DraftPicker:
    """Ranks the candidates by drafted gains, and spends real passes and new drafts only where much is at stake."""

    def __init__(self, draft: Draft, weights: ScoreWeights) -> None:
        self.draft, self.weigh = draft, weights.looking_ahead
        self.gain = table(draft.views, 2)
        self.regions = draft.views.pixels.count_nonzero(1)[:, None].cpu()
        # The rest are (side, image).
        self.used = torch.tensor([[weights.needs_kept], [weights.collaboration > 0]])
        self.score = self.gain[..., 0] * torch.nan  # of the current views, where they have been run
        self.age = torch.full_like(self.score, MAX_AGE)

    def _spread(self, candidates: Keep) -> Tensor:
        """s, (side, image): the deviation of the candidates' estimated gains. The estimates' errors grow with it."""
        gain = self.gain.masked_fill(~candidates, torch.nan)
        return (gain - gain.nanmean(2, keepdim=True)).square().nanmean(2).sqrt()

    def _due(self, candidates: Keep) -> Tensor:
        """Draft again once age * s > DRIFT, or at MAX_AGE. Each pick changes the view, and so outdates the gains."""
        stale = (self.age >= MAX_AGE) | (self.age * self._spread(candidates) > DRIFT)
        return stale & self.used & (candidates.sum(1) > 1)

    def redraft(self, due: Tensor, chosen: Keep, candidates: Keep) -> Tensor:
        """New gains for these (side, image) views. Returns the views' real probabilities."""
        views, found = self.draft.views, []
        for side, image in (part.T for part in due.nonzero().split(self.draft.chunk)):
            score = partial(self.weigh, targets=views.targets[views.send(image)], removed=views.send(side == REMOVED))
            found.append(self.draft.gains(image, chosen[image] ^ (side[:, None] == REMOVED), candidates[image], score))
        logits, gains = map(torch.cat, zip(*found, strict=True))
        side, image = due.nonzero().T
        measured = measure(views, self.weigh, side, image, logits, gains.T)
        self.score[due], self.gain[due], self.age[due] = measured[1], measured[2:].T, 0
        return measured[0]

    def best(self, step: Step, candidates: Keep) -> Keep:
        if (due := self._due(candidates)).any():
            self.redraft(due, step.chosen, candidates)
        # d = s * sqrt(1 + age / 2): how far off an estimate may be. Each pick since the draft adds its own error.
        doubt = self._spread(candidates) * (1 + self.age / 2).sqrt()
        total = self.gain.sum(0).masked_fill(~candidates, -torch.inf)
        place = places(total, candidates)
        sides = self._sides_worth_running(doubt)

        shortlist = candidates & ((place == 0) | (place < SHORTLIST) & self._could_win(total, doubt))
        step.run(shortlist & sides & (shortlist.sum(1, keepdim=True) > 1))  # a lone favourite needs no check
        surprised = self._surprised(step)
        shortlist |= candidates & surprised & (place < (self.regions // 4).clamp(max=LONG_LIST))
        step.run(shortlist & sides & surprised)
        # On one side of one image the shortlist's figures are all real or all estimates, so they compare.
        return best_of(_or(step.score, self.gain).sum(0), shortlist)

    def _could_win(self, total: Tensor, doubt: Tensor) -> Keep:
        """Those that trail the favourite by less than |d| - TOLERANCE, since a smaller gain is not worth a pass.

        Where the kept side's d > SURPRISE / 2, all count: the probability is rising, and such picks decide Insertion.
        """
        close = total.amax(1, keepdim=True) - total < doubt.norm(dim=0)[:, None] - TOLERANCE
        return close | (doubt[KEPT, :, None] > SURPRISE / 2)

    def _sides_worth_running(self, doubt: Tensor) -> Tensor:
        """Those with d > TOLERANCE / 2 and d > MINOR * the other side's. Any other could hardly change the winner."""
        return ((doubt > TOLERANCE / 2) & (doubt > MINOR * doubt.amax(0)))[..., None]

    def _surprised(self, step: Step) -> Tensor:
        """Whether max e - min e > SURPRISE, for e = real - estimated on the kept views that were run.

        An error that all share cannot reorder them. Errors this unequal can, so the winner may be further down.
        """
        error = step.score[KEPT] - self.gain[KEPT]
        return (error.nan_to_num(-torch.inf).amax(1) - error.nan_to_num(torch.inf).amin(1) > SURPRISE)[:, None]

    def finish(self, step: Step, candidates: Keep, winner: Keep, wanted: Sides) -> None:
        """Real results replace the estimates, and the winner's views become the current ones."""
        self.gain, self.age = _or(step.score - self.score[..., None], self.gain), self.age + 1
        # A draft starts with a real pass, so one that the next step needs anyway also gives a missing result.
        due = self._due(candidates & ~winner) & (wanted & step.score.isnan()).any(2)
        if due.any():
            step.probability[winner & due[..., None]] = self.redraft(due, step.chosen | winner, candidates & ~winner)
            step.score[winner & due[..., None]] = self.score[due]
        step.run(wanted)
        self.score = step.score.where(winner, 0).sum(2)
