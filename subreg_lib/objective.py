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


def _mirror(c: Config, start: nn.Module, weight: float) -> tuple[Regulariser, float]:
    shared = c.model_dump(include={"regions", "grid", "fill", "precision"})
    loss = MirrorConsistencyLoss(start=start, weight=weight, anchor=c.mirror_anchor, views=c.mirror_views, **shared)
    return loss, weight


# From the settings and the starting model, each method's regulariser and the weight of its penalty. Its other terms
# weigh 1. "a+b" trains with both.
METHODS: dict[str, Callable[[Config, nn.Module], tuple[Regulariser, float]]] = {
    "subr": lambda c, _: (_ranking(c), c.subr_weight),
    "gc": lambda c, _: (GradCAMConsistencyLoss(shrink=c.gc_shrink, pooled=c.pooled_cam), c.gc_weight),
    "cgc": lambda c, _: (ContrastiveGradCAMLoss(temperature=c.cgc_temperature, pooled=c.pooled_cam), c.cgc_weight),
    "mirror": lambda c, start: _mirror(c, start, c.mirror_weight),
    "masked": lambda c, start: _mirror(c, start, 0.0),
}


class Objective(nn.Module):
    """A model with its loss. A step is one call of this module, which is what DistributedDataParallel needs."""

    def __init__(self, model: nn.Module, method: str, config: Config) -> None:
        super().__init__()
        for name in method.split("+"):
            check_choice("training method", name, ["baseline", *METHODS])
        self.model, self.precision = model, config.precision
        self.parts = [METHODS[name](config, model) for name in method.split("+") if name != "baseline"]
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
