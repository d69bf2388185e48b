"""The three scores of a subset of regions (paper A, Eqs. 1-4)."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from subreg_lib.checks import check_range
from subreg_lib.shapes import Labels, Logits, Scores

LOOK_AHEAD = (0.15, 0.1)  # weights of log consistency and log collaboration


def consistency(kept: Logits, targets: Labels) -> Scores:
    """Eq. 1: the target's probability when only the subset is shown."""
    return kept.softmax(1).gather(1, targets[:, None])[:, 0]


def confidence(kept: Logits) -> Scores:
    """Eq. 2, 1 - C / sum(exp(z) + 1), in a form that cannot overflow."""
    return (kept.logsumexp(1) - math.log(kept.shape[1])).sigmoid()


def collaboration(removed: Logits, targets: Labels) -> Scores:
    """Eq. 3: how much of the target's probability is gone when the subset is hidden."""
    return 1 - consistency(removed, targets)


def margin(logits: Logits, targets: Labels) -> Scores:
    """The target's log-odds: its probability is the sigmoid of this."""
    others = logits.scatter(1, targets[:, None], -torch.inf)
    return logits.gather(1, targets[:, None])[:, 0] - others.logsumexp(1)


@dataclass(frozen=True)
class ScoreWeights:
    """Eq. 4, split by the view that each part needs: the score is `of_kept + of_removed`."""

    consistency: float = 1.0
    confidence: float = 1.0
    collaboration: float = 1.0

    def __post_init__(self) -> None:
        for weight in astuple(self):
            check_range("A score's weight", weight, 0)
        if not any(astuple(self)):
            raise ValueError("At least one of the three scores needs a weight above 0.")

    @property
    def needs_kept(self) -> bool:
        return bool(self.consistency or self.confidence)

    def of_kept(self, kept: Logits, targets: Labels) -> Scores:
        return self.consistency * consistency(kept, targets) + self.confidence * confidence(kept)

    def of_removed(self, removed: Logits, targets: Labels) -> Scores:
        return self.collaboration * collaboration(removed, targets)

    def of_views(self, logits: Logits, targets: Labels, removed: Tensor) -> Scores:
        return torch.where(removed, self.of_removed(logits, targets), self.of_kept(logits, targets))

    def looking_ahead(
        self, logits: Logits, targets: Labels, removed: Tensor, by: Sequence[float] = LOOK_AHEAD
    ) -> Scores:
        """Eq. 4, plus `by` times the logarithms of Eqs. 1 and 3: near 0 these are flat, and hide a good pick."""
        log_odds = margin(logits, targets)
        ahead = torch.where(
            removed,
            by[1] * self.collaboration * F.logsigmoid(-log_odds),
            by[0] * self.consistency * F.logsigmoid(log_odds),
        )
        return (self.of_views(logits, targets, removed) + ahead) / max(astuple(self))
