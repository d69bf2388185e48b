"""Mirror consistency: the flip-only case of the consistency loss, with a gentler recipe of its own."""

from typing import Any

from torch import Tensor

from subreg_lib.attribution.paths import SELECTED
from subreg_lib.losses.consistency import ConsistencyLoss, power


class MirrorConsistencyLoss(ConsistencyLoss):
    """Equal logits for a view and its mirror. The other keywords, such as `start`, are ConsistencyLoss's.

        penalty = mean (z - z')^2 / mean z^2, for the centred logits z of an image's views and z' of their mirrors

    Only the whole image is anchored. Weight 0 leaves only the cross-entropies, which is the masked control.
    """

    name, version = "mirror", 3
    share, anchored = SELECTED, slice(-1, None)

    def __init__(self, *, weight: float = 10.0, anchor: float = 5.0, views: int = 2, **others: Any) -> None:
        super().__init__(transforms="flip", weight=weight, anchor=anchor, sharpen=1, deletion=1, views=views, **others)

    def _penalty(self, logits: Tensor) -> Tensor:
        return (power(logits[0] - logits[1]) / (power(logits) + 1e-6)).mean()
