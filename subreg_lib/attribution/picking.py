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

FAR_AHEAD = (0.8, 0.5)  # see `ScoreWeights.looking_ahead`; looking further makes up for running fewer candidates
ROUNDS = (1, 2, 2, 5)  # the most candidates that each round of a drafted step runs
# DraftPicker's methods give each of the rest its formula.
TOLERANCE, DRIFT = 0.025, 0.12  # these two are scores
DOUBT, RISING, SHARED, MINOR = 0.15, 0.2, 0.25, 0.5
MAX_AGE = (5, 24)  # picks that one draft of each side may serve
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

    def learn(self, step: Step, winner: Keep) -> None:
        self.guess = _or(step.score[REMOVED], self.guess)


class DraftPicker:
    """Lazy greedy: it runs the favourite by drafted gains, and then only those that might still beat it."""

    def __init__(self, draft: Draft, weights: ScoreWeights, ahead: tuple[float, float] | None = None) -> None:
        self.draft, self.weigh = draft, partial(weights.looking_ahead, by=ahead or FAR_AHEAD)
        self.gain = table(draft.views, 2)
        self.regions = draft.views.pixels.count_nonzero(1).cpu()
        # The rest are (side, image).
        self.used = torch.tensor([[weights.needs_kept], [weights.collaboration > 0]])
        self.score = torch.zeros_like(self.gain[..., 0])  # of the current views; an estimate where one was not run
        self.age = torch.full_like(self.score, max(MAX_AGE))

    def _spread(self, candidates: Keep) -> Tensor:
        """s, (side, image): the deviation of the candidates' estimated gains. The estimates' errors grow with it."""
        gain = self.gain.masked_fill(~candidates, torch.nan)
        return (gain - gain.nanmean(2, keepdim=True)).square().nanmean(2).sqrt()

    def _stake(self, candidates: Keep) -> Tensor:
        """w, the root of the share of regions that is left: a late mistake lowers little of the curve."""
        return (candidates.sum(1) / self.regions).sqrt()

    def _due(self, candidates: Keep) -> Tensor:
        """Draft again once age * s * w > DRIFT, or at MAX_AGE: each pick changes the view, and outdates the gains."""
        drifted = self.age * self._spread(candidates) * self._stake(candidates) > DRIFT
        return (drifted | (self.age >= torch.tensor(MAX_AGE)[:, None])) & self.used & (candidates.sum(1) > 1)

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

    def _gains(self, step: Step) -> Tensor:
        """(side, image, region): real where a view was run. The other estimates move by SHARED of the mean error."""
        error = step.score - self.score[..., None] - self.gain
        return self.gain + _or(error, SHARED * error.nanmean(2, keepdim=True).nan_to_num())

    def best(self, step: Step, candidates: Keep) -> Keep:
        """A rival is run if its estimate exceeds g + TOLERANCE / w - DOUBT * |s| - RISING * max(g, 0), for the best
        real gain g so far. A lead too small to matter is not worth a pass, and large gains are the least sure."""
        if (due := self._due(candidates)).any():
            self.redraft(due, step.chosen, candidates)
        spread, run = self._spread(candidates), torch.zeros_like(candidates)
        sides = self.used & (spread >= MINOR * spread.amax(0))  # any other could hardly change the winner
        lead = TOLERANCE / self._stake(candidates) - DOUBT * spread.norm(dim=0)
        total, rivals, latest = self.gain.sum(0), candidates, run
        for number, width in enumerate(ROUNDS, 1):
            if number == len(ROUNDS):  # the long list pays only if the estimates ranked the leader as low as this
                rivals &= (latest & best_of(total, run)).any(1, keepdim=True)
            run |= (latest := rivals & (places(total, rivals) < width))
            step.run(run & sides[..., None])
            total = self._gains(step).sum(0)
            gain = total.masked_fill(~run, -torch.inf).amax(1)
            rivals = candidates & ~run & (total > (gain + lead - RISING * gain.relu())[:, None])
        return best_of(total, run)

    def learn(self, step: Step, winner: Keep) -> None:
        """Real gains replace the estimates, and the winner's views become the current ones."""
        self.gain, self.age = _or(step.score - self.score[..., None], self.gain), self.age + 1
        self.score += self.gain.where(winner, 0).sum(2)
