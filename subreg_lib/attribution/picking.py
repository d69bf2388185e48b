"""One step of the search: finding each image's best candidate, exactly or from a draft."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from subreg_lib.attribution.draft import Draft
from subreg_lib.attribution.scores import ScoreWeights, consistency, margin
from subreg_lib.attribution.views import Views
from subreg_lib.models.runtime import check_finite
from subreg_lib.shapes import Keep, Labels, Logits, Scores, Sides

KEPT, REMOVED = 0, 1  # the two sides of a candidate: the subset shown alone, and the subset hidden

# How a drafted search spends its passes; DraftPicker's methods give each its formula. These three are scores:
TOLERANCE, SURPRISE, DRIFT = 0.012, 0.12, 0.015
MAX_AGE = 4  # picks that one draft may serve
MINOR = 1 / 4
SHORTLIST, LONG_LIST = 3, 12
LOOK_AHEAD = (0.15, 0.1)  # weights of log consistency and log collaboration


def only(side: int, mask: Keep) -> Sides:
    return torch.stack([mask & (side == KEPT), mask & (side == REMOVED)])


def _argmax(scores: Tensor, allowed: Keep) -> Keep:
    """One-hot; the lowest index wins a tie, and a row with nothing allowed is empty."""
    return F.one_hot(scores.masked_fill(~allowed, -torch.inf).argmax(1), scores.shape[1]).bool() & allowed


def _or(values: Tensor, fallback: Tensor) -> Tensor:
    return torch.where(values.isnan(), fallback, values)


class Step:
    """The candidates' real results, in (side, image, region) tables that are NaN until a view has been run."""

    def __init__(self, views: Views, chosen: Keep, weigh: Callable[..., Scores]) -> None:
        self.views, self.targets, self.chosen, self.weigh = views, views.targets, chosen, weigh
        self.probability, self.score = views.table(2, 2) * torch.nan

    def run(self, wanted: Sides) -> None:
        """Run those of the wanted views that are still missing."""
        side, image, region = index = (wanted & self.score.isnan()).nonzero(as_tuple=True)
        if len(image):
            subset = self.chosen[image].scatter(1, region[:, None], True)
            self.record(index, self.views.logits(image, subset ^ (side[:, None] == REMOVED)))

    def record(self, index: tuple[Tensor, ...], logits: Logits) -> None:
        check_finite(logits)
        side, image, _ = index
        self.probability[index] = consistency(logits, self.targets[image])
        self.score[index] = self.weigh(logits, self.targets[image], side == REMOVED)


class ExactPicker:
    """Scores every candidate that could win."""

    def __init__(self, views: Views, weights: ScoreWeights) -> None:
        self.weights, self.weigh = weights, weights.of_views
        self.guess = views.table()  # at the removed scores: it saves work and changes nothing

    def best(self, step: Step, candidates: Keep) -> Keep:
        if self.weights.needs_kept:
            step.run(only(KEPT, candidates))
        if self.weights.collaboration:
            if self.weights.needs_kept:
                # Collaboration is at most 1, so whoever cannot beat the favourite even then needs no removed view.
                favourite = _argmax(step.score[KEPT] + self.guess, candidates)
                step.run(only(REMOVED, favourite))
                to_beat = (step.score.nansum(0) * favourite).sum(1, keepdim=True)
                candidates = candidates & (step.score[KEPT] + self.weights.collaboration >= to_beat)
            step.run(only(REMOVED, candidates))
        return _argmax(step.score.nansum(0), candidates)

    def finish(self, step: Step, candidates: Keep, winner: Keep, wanted: Sides) -> None:
        step.run(wanted)
        self.guess = _or(step.score[REMOVED], self.guess)


class DraftPicker:
    """Ranks the candidates by drafted gains, and spends real passes and new drafts only where much is at stake."""

    def __init__(self, views: Views, weights: ScoreWeights) -> None:
        self.draft, self.weights = Draft(views), weights
        self.gain, self.regions = views.table(2), views.pixels.count_nonzero(1)[:, None]
        # The rest are (side, image).
        self.used = torch.tensor([[weights.needs_kept], [weights.collaboration > 0]], device=self.gain.device)
        self.score = self.gain[..., 0] * torch.nan  # of the current views, where they have been run
        self.age = torch.full_like(self.score, MAX_AGE)

    def weigh(self, logits: Logits, targets: Labels, removed: Tensor) -> Scores:
        """Eq. 4, plus a little of the logarithms of Eqs. 1 and 3: near 0 these are flat, and hide a good pick."""
        w, log_odds = self.weights, margin(logits, targets)
        ahead = torch.where(
            removed,
            LOOK_AHEAD[REMOVED] * w.collaboration * F.logsigmoid(-log_odds),
            LOOK_AHEAD[KEPT] * w.consistency * F.logsigmoid(log_odds),
        )
        return (w.of_views(logits, targets, removed) + ahead) / max(w.consistency, w.confidence, w.collaboration)

    def _spread(self, candidates: Keep) -> Tensor:
        """s, (side, image): the deviation of the candidates' estimated gains. The estimates' errors grow with it."""
        gain = self.gain.masked_fill(~candidates, torch.nan)
        return (gain - gain.nanmean(2, keepdim=True)).square().nanmean(2).sqrt()

    def _due(self, candidates: Keep) -> Tensor:
        """Draft again once age * s > DRIFT, or at MAX_AGE. Each pick changes the view, and so outdates the gains."""
        stale = (self.age >= MAX_AGE) | (self.age * self._spread(candidates) > DRIFT)
        return stale & self.used & (candidates.sum(1) > 1)

    def redraft(self, due: Tensor, chosen: Keep, candidates: Keep) -> Logits:
        """New gains for these (side, image) views. Returns the views' real logits."""
        targets, found = self.draft.views.targets, []
        for side, image in (part.T for part in due.nonzero().split(self.draft.chunk)):
            score = partial(self.weigh, targets=targets[image], removed=side == REMOVED)
            keep = chosen[image] ^ (side[:, None] == REMOVED)
            logits, self.gain[side, image] = self.draft.gains(image, keep, candidates[image], score)
            self.score[side, image] = score(logits)
            found.append(logits)
        self.age = self.age * ~due
        return torch.cat(found)

    def best(self, step: Step, candidates: Keep) -> Keep:
        if (due := self._due(candidates)).any():
            check_finite(self.redraft(due, step.chosen, candidates))
        # d = s * sqrt(1 + age / 2): how far off an estimate may be. Each pick since the draft adds its own error.
        doubt = self._spread(candidates) * (1 + self.age / 2).sqrt()
        total = self.gain.sum(0).masked_fill(~candidates, -torch.inf)
        place = total.argsort(dim=1, descending=True, stable=True).argsort(1)
        sides = self._sides_worth_running(doubt)

        shortlist = candidates & ((place == 0) | (place < SHORTLIST) & self._could_win(total, doubt))
        step.run(shortlist & sides & (shortlist.sum(1, keepdim=True) > 1))  # a lone favourite needs no check
        surprised = self._surprised(step)
        shortlist |= candidates & surprised & (place < (self.regions // 4).clamp(max=LONG_LIST))
        step.run(shortlist & sides & surprised)
        # On one side of one image the shortlist's figures are all real or all estimates, so they compare.
        return _argmax(_or(step.score, self.gain).sum(0), shortlist)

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
            logits = self.redraft(due, step.chosen | winner, candidates & ~winner)
            step.record((wanted & due[..., None]).nonzero(as_tuple=True), logits)
        step.run(wanted)
        self.score = step.score.where(winner, 0).sum(2)
