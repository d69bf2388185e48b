"""Drafting for any classifier: what each region gained when it was last run says which few to run now."""

import torch
from torch import Tensor

from subreg_lib.attribution.picking import KEPT, REMOVED, Step, best_of, places, table
from subreg_lib.attribution.scores import ScoreWeights, consistency, margin
from subreg_lib.attribution.views import Views
from subreg_lib.models.runtime import gradient_at
from subreg_lib.shapes import Keep

# A region's rank is its standardised stale gain, plus these times: the standardised gradient, the steps since it was
# run, whether it borders any pick, and whether it borders the latest.
GRADIENT, AGE, BORDER, LATEST = 0.7, 0.05, 2.0, 1.0
FAINT = 0.6  # the strength of the unchosen regions where the gradient is taken; at 0 it says little
PICKS, RISE, LEFT = 3, 0.02, 0.1  # see `_phase`
# How many of 49 regions are run on the leading side, and then on the other, in each phase.
WIDTHS = [[3, 1], [12, 1], [10, 3], [12, 8]]
ATTENTION_WIDTHS = [[7, 1], [22, 1], [10, 10], [22, 12]]  # with WIDTHS, Swin falls short of greedy's Insertion


def mask_gradients(views: Views, image: Tensor, strength: Tensor) -> Tensor | None:
    """(view, region): of the target's log-odds by each region's strength, 0 being hidden. None for a black box."""
    found = []
    for own, part in zip(*(views.send(x).split(views.graph_chunk) for x in (image, strength)), strict=True):
        gradient = gradient_at(part, lambda s, own=own: margin(views.blended(own, s), views.targets[own]))  # type: ignore
        if gradient is None:
            return None
        found.append(gradient)
    return torch.cat(found).cpu()


def borders(views: Views) -> Tensor:
    """(image, region, region): whether two regions share an edge."""
    ids, count = views.regions, views.pixels.shape[1]
    pairs = torch.cat([(x[:, 1:] * count + x[:, :-1]).flatten(1) for x in (ids, ids.mT)], 1)
    found = ids.new_zeros(len(ids), count**2, dtype=torch.bool).scatter(1, pairs, True).unflatten(1, (count, count))
    return (found | found.mT).cpu()


def _standardised(x: Tensor, candidates: Keep) -> Tensor:
    """To a mean of 0 and a deviation of 1 over each image's candidates. What is unknown counts as average."""
    x = x.masked_fill(~candidates | ~x.isfinite(), torch.nan)
    x = x - x.nanmean(-1, keepdim=True)
    return (x / x.square().nanmean(-1, keepdim=True).sqrt()).nan_to_num(0, 0, 0)


def _log_odds(p: Tensor) -> Tensor:
    return (p + 1e-30).log() - (1 - p + 1e-7).log()


class StalePicker:
    """Runs the best-ranked candidates on the side where most is at stake, and the best of those on the other."""

    def __init__(self, views: Views, weights: ScoreWeights) -> None:
        self.views, self.weights, self.weigh = views, weights, weights.looking_ahead
        self.borders, self.has_gradients = borders(views), True
        attends = any("Attention" in type(module).__name__ for module in views.net.model.modules())
        self.widths = torch.tensor(ATTENTION_WIDTHS if attends else WIDTHS)
        self.gain, self.age = table(views, 2) * torch.nan, table(views, 2)  # in log-odds, in the side's favour
        exists = views.pixels.cpu() > 0
        self.scale, self.latest = (exists.sum(1, keepdim=True) / 49).sqrt(), torch.zeros_like(exists)
        ends = views.blank(), views.logits(torch.arange(len(exists)), exists)
        self.curve = [torch.stack([consistency(end, views.targets) for end in ends]).cpu()]  # each is (side, image)

    def _phase(self) -> tuple[Tensor, Tensor]:
        """Whether the kept view's probability is still rising (it is below 1/2, or rose by RISE in PICKS picks), and
        whether the removed view's is still above LEFT. Once neither holds, the order hardly matters."""
        (kept, removed), earlier = self.curve[-1], self.curve[-1 - PICKS :][0][KEPT]
        rising = (kept < 0.5) | (kept - earlier > RISE)
        return rising & self.weights.needs_kept, (removed > LEFT) & (self.weights.collaboration > 0)

    def _slope(self, due: Tensor, removing: Tensor, chosen: Keep) -> Tensor:
        """For the `due` images, how fast the leading side gains as a region is faded in, or out if `removing`."""
        slope = table(self.views)
        if self.has_gradients and due.any():
            strength = torch.full_like(slope, FAINT).where(~chosen, (~removing[:, None]).to(slope))
            found = mask_gradients(self.views, due.nonzero()[:, 0], strength[due])
            self.has_gradients = found is not None
            slope[due] = 0 if found is None else found
        return slope

    def best(self, step: Step, candidates: Keep) -> Keep:
        (rising, lingering), first = self._phase(), len(self.curve) == 1
        removing = (lingering & ~rising) | (not self.weights.needs_kept)
        leading = torch.stack([~removing, removing])[..., None]
        widths = (self.widths[rising + 2 * lingering] * self.scale).round().clamp(min=1)

        shortlist = candidates  # nothing is known at first, so all are run
        if not first:
            slope = self._slope((rising | lingering) & (candidates.sum(1) > widths[:, 0]), removing, step.chosen)
            rank = ((_standardised(self.gain, candidates) + AGE * self.age) * leading).sum(0)
            rank += GRADIENT * _standardised(slope, candidates)
            for weight, picks in ((BORDER, step.chosen), (LATEST, self.latest)):
                rank += weight * (self.borders & picks[:, None]).any(2)
            shortlist = candidates & (places(rank, candidates) < widths[:, :1])
        step.run(shortlist & leading)
        if self.weights.needs_kept and self.weights.collaboration:
            shortlist = shortlist & (places(step.score.nansum(0), shortlist) < widths[:, 1:])
            step.run(shortlist.expand(2, -1, -1))
        return best_of(step.score.nansum(0), shortlist)

    def learn(self, step: Step, winner: Keep) -> None:
        change, missed = _log_odds(step.probability) - _log_odds(self.curve[-1])[..., None], step.score.isnan()
        change[REMOVED] *= -1
        self.gain, self.age = self.gain.where(missed, change), (self.age + 1) * missed
        self.curve.append(step.probability.where(winner, 0).sum(2))
        self.latest = winner
