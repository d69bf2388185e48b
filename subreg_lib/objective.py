"""The training methods, and the loss that each one minimises."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from subreg_lib.checks import check_choice
from subreg_lib.config import Config
from subreg_lib.data.images import ImageSet
from subreg_lib.losses.base import Regulariser, Seeds, Terms
from subreg_lib.losses.consistency import ConsistencyLoss, safe_weight
from subreg_lib.losses.gradcam import ContrastiveGradCAMLoss, GradCAMConsistencyLoss
from subreg_lib.losses.mirror import MirrorConsistencyLoss
from subreg_lib.losses.ranking import SubmodularRankingLoss
from subreg_lib.losses.transplant import TransplantLoss
from subreg_lib.models.runtime import Classifier
from subreg_lib.shapes import Images, Labels

type Loss = Callable[[nn.Module, Images, Labels], Tensor]
type Method = str | Loss | Sequence[str | Loss]
_OF_VIEWS = {"regions", "grid", "fill", "precision"}  # the settings that masked views share with the search


def _ranking(c: Config, start: nn.Module) -> Regulariser:
    recipe: dict[str, Any] = {} if c.exact_recipe else {"search": c.search, "pairs": c.pairs}
    shared = c.model_dump(include={"margin", "min_confidence", "max_area", "precision"})
    return SubmodularRankingLoss(weights=c.score_weights, **recipe, **shared, **c.search_fields)


def _mirror(c: Config, start: nn.Module) -> Regulariser:
    shared = c.model_dump(include=_OF_VIEWS)
    return MirrorConsistencyLoss(
        start=start, weight=c.mirror_weight, anchor=c.mirror_anchor, views=c.mirror_views, **shared
    )


def _consistency(c: Config, start: nn.Module, images: ImageSet | None = None) -> Regulariser:
    shared = c.model_dump(include=_OF_VIEWS)
    recipe: dict[str, Any] = {
        "weight": safe_weight(c.consistency_weight, start, images, c.precision) if images else c.consistency_weight,
        "anchor": c.consistency_anchor,
        "sharpen": c.consistency_sharpen,
    }
    return ConsistencyLoss(start=start, transforms=c.consistency_transforms, **recipe, **shared)


def _transplant(images: Any, c: Config, start: nn.Module) -> Regulariser:
    moves = {"flip": bool(c.flip), "shift": c.min_crop is not None and c.min_crop < 1}
    return TransplantLoss(start=start, images=images, classes=c.shortcut_classes, precision=c.precision, **moves)


# Each method's regulariser, from the settings and the starting model. "baseline" has none.
REGULARISERS: dict[str, Callable[[Config, nn.Module], Regulariser]] = {
    "subr": _ranking,
    "gc": lambda c, _: GradCAMConsistencyLoss(shrink=c.gc_shrink, pooled=c.pooled_cam),
    "cgc": lambda c, _: ContrastiveGradCAMLoss(temperature=c.cgc_temperature, pooled=c.pooled_cam),
    "mirror": _mirror,
    "masked": lambda c, start: _mirror(c.replace(mirror_weight=0), start),
    "consistency": _consistency,
    "augmented": lambda c, start: _consistency(c.replace(consistency_weight=0), start),
}
# The setting that weighs each. Any other loss carries its own weight.
WEIGHTS = {
    SubmodularRankingLoss: "subr_weight",
    GradCAMConsistencyLoss: "gc_weight",
    ContrastiveGradCAMLoss: "cgc_weight",
}
CROSS_ENTROPIES = ("cross_entropy", "crop_cross_entropy")  # terms that a regulariser's passes may give for free


class _OwnLoss(Regulariser):
    """A user's function, or any other callable, of (model, images, labels)."""

    def __init__(self, loss: Loss) -> None:
        super().__init__()
        self.loss = loss
        name = getattr(loss, "__name__", None) or getattr(loss, "func", type(loss)).__name__
        self.name = re.sub(r"\W", "", name).replace("cross_entropy", "own")[:40]  # type: ignore[misc]
        self.transforms = getattr(loss, "transforms", ())

    def terms(self, model: nn.Module, images: Images, labels: Labels, seeds: Seeds = None) -> Terms:
        value = self.loss(model, images, labels)
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise ValueError(f"Your loss {self.name} must return a tensor that holds one number.")
        return {self.name: value.reshape(())}


class Objective(nn.Module):
    """A model with its loss. A step is one call of this module, which is what DistributedDataParallel needs."""

    def __init__(self, model: nn.Module, method: Method, config: Config, images: ImageSet | None = None) -> None:
        super().__init__()
        self.model, self.precision = model, config.precision
        self.parts: list[tuple[Regulariser, float]] = []
        with_images = {"transplant": partial(_transplant, images), "consistency": partial(_consistency, images=images)}
        names, known = [], REGULARISERS | with_images
        for one in method.split("+") if isinstance(method, str) else [method] if callable(method) else method:
            if not callable(one):
                check_choice("training method", one, ["baseline", *known])
            if one != "baseline":
                loss = known[one](config, model) if isinstance(one, str) else one
                has_terms = isinstance(loss, Regulariser) and type(loss).terms is not Regulariser.terms
                part = loss if has_terms and isinstance(loss, Regulariser) else _OwnLoss(loss)
                self.parts.append((part, getattr(config, WEIGHTS[type(part)]) if type(part) in WEIGHTS else 1.0))
                names.append(one if isinstance(one, str) else part.name)
        self.name = "+".join(names) or "baseline"
        self.has_own_loss = any(not type(p).__module__.startswith("subreg_lib.losses") for p, _ in self.parts)
        if len({part.name for part, _ in self.parts} - {"loss"}) < len(self.parts):
            raise ValueError(f"The method {self.name!r} has the same regulariser twice, or one that is called loss.")

    def forward(
        self, images: Images, labels: Labels, plain: bool = False, seeds: Seeds = None
    ) -> tuple[Tensor, dict[str, float]]:
        """The loss, and its terms and statistics for the history. `plain` is cross-entropy alone."""
        terms: Terms = {}
        stats: dict[str, float] = {}
        penalties = []
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.precision == "bfloat16"):
            # Regularisers first: the ranking loss then frees its graphs before the batch's own is built.
            for regulariser, weight in (parts := [] if plain else self.parts):
                terms |= (own := regulariser.terms(self.model, images, labels, seeds))
                stats |= regulariser.stats
                penalties.append(weight * regulariser.combine(own))
            if "cross_entropy" not in terms and not any(part.replaces_cross_entropy for part, _ in parts):
                terms["cross_entropy"] = F.cross_entropy(Classifier(self.model)(images), labels)
        loss = torch.stack([*penalties, *(terms[name] for name in CROSS_ENTROPIES if name in terms)]).sum()
        values = torch.stack([loss, *terms.values()]).detach().tolist()
        return loss, dict(zip(["loss", *terms], values, strict=True)) | stats
