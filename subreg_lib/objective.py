"""The table of training methods, and the loss that each one minimises."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from subreg_lib.checks import check_choice
from subreg_lib.config import Config
from subreg_lib.losses.base import Regulariser, Seeds
from subreg_lib.losses.gradcam import ContrastiveGradCAMLoss, GradCAMConsistencyLoss
from subreg_lib.losses.mirror import MirrorConsistencyLoss
from subreg_lib.losses.ranking import SubmodularRankingLoss
from subreg_lib.models.runtime import Classifier
from subreg_lib.shapes import Images, Labels


def _ranking(c: Config) -> Regulariser:
    shared = "margin threshold min_confidence max_area regions grid fill precision"
    shared += "" if c.exact_recipe else " search pairs"
    return SubmodularRankingLoss(weights=c.score_weights, **c.model_dump(include=set(shared.split())))


def _mirror(c: Config, weight: float) -> tuple[Regulariser, float]:
    return MirrorConsistencyLoss(
        weight=weight, views=c.mirror_views, regions=c.regions, grid=c.grid, fill=c.fill
    ), weight


# Each method's regulariser and the weight of its penalty. Cross-entropies weigh 1. "a+b" trains with both.
METHODS: dict[str, Callable[[Config], tuple[Regulariser, float]]] = {
    "subr": lambda c: (_ranking(c), c.subr_weight),
    "gc": lambda c: (GradCAMConsistencyLoss(shrink=c.gc_shrink, pooled=c.pooled_cam), c.gc_weight),
    "cgc": lambda c: (ContrastiveGradCAMLoss(temperature=c.cgc_temperature, pooled=c.pooled_cam), c.cgc_weight),
    "mirror": lambda c: _mirror(c, c.mirror_weight),
    "masked": lambda c: _mirror(c, 0.0),
}


class Objective(nn.Module):
    """A model with its loss. A step is one call of this module, which is what DistributedDataParallel needs."""

    def __init__(self, model: nn.Module, method: str, config: Config) -> None:
        super().__init__()
        for name in method.split("+"):
            check_choice("training method", name, ["baseline", *METHODS])
        self.model, self.precision = model, config.precision
        self.parts = [METHODS[name](config) for name in method.split("+") if name != "baseline"]
        self.weights = {regulariser.name: weight for regulariser, weight in self.parts}
        if len(self.weights) < len(self.parts):
            raise ValueError(f"The method {method!r} has the same regulariser twice.")

    def settings(self) -> list[Any]:
        return [(part.name, part.version, asdict(part), weight) for part, weight in self.parts]

    def forward(
        self, images: Images, labels: Labels, plain: bool = False, seeds: Seeds = None
    ) -> tuple[Tensor, dict[str, float]]:
        """The loss, and its terms and statistics for the history. `plain` is cross-entropy alone."""
        terms: dict[str, Tensor] = {}
        stats: dict[str, float] = {}
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.precision == "bfloat16"):
            # Regularisers first: the ranking loss then frees its graphs before the batch's own is built.
            for regulariser, _ in [] if plain else self.parts:
                terms |= regulariser.terms(self.model, images, labels, seeds)
                stats |= regulariser.stats
            if "cross_entropy" not in terms:
                terms["cross_entropy"] = F.cross_entropy(Classifier(self.model)(images), labels)
        loss = torch.stack([self.weights.get(name, 1.0) * term for name, term in terms.items()]).sum()
        values = torch.stack([loss, *terms.values()]).detach().tolist()
        return loss, dict(zip(["loss", *terms], values, strict=True)) | stats
