"""What every regulariser has in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import ClassVar

import torch
from torch import Tensor, nn

from subreg_lib.models.inputs import check_input
from subreg_lib.shapes import Images, Labels

type Seeds = Sequence[int] | None  # one for each sample
type Terms = dict[str, Tensor]


def generators(seeds: Seeds, count: int) -> list[torch.Generator]:
    """One for each sample, so that its draws do not depend on which process has it, or on its neighbours."""
    return [torch.Generator().manual_seed(seed) for seed in seeds or torch.randint(2**62, (count,)).tolist()]


def takes_batch[**P](terms: Callable[P, Terms]) -> Callable[P, Terms]:
    """Check a loss's batch. Leave inference mode too, since even a loss's value may need gradients inside."""

    @wraps(terms)
    def checked(self, model, images, labels, seeds=None):  # type: ignore[no-untyped-def]
        if images.ndim != 4 or labels.shape != images.shape[:1] or labels.is_floating_point():
            raise ValueError(
                "A loss takes (batch, channel, height, width) images and a class index for each, "
                f"not {tuple(images.shape)} and {tuple(labels.shape)}."
            )
        check_input(model, images)
        wanted = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(wanted):
            return terms(self, model, *(x.clone() if x.is_inference() else x for x in (images, labels)), seeds)

    return checked  # type: ignore[return-value]


@dataclass(eq=False, kw_only=True)
class Regulariser(nn.Module):
    """Maps a model and a batch to a loss. A plain function will do for that; subclass this to log several terms."""

    name: ClassVar[str] = "penalty"
    version: ClassVar[int] = 1  # raise when the same settings would train other weights
    replaces_cross_entropy: ClassVar[bool] = False  # `sr.train` then adds no plain one
    unkeyed: ClassVar[tuple[str, ...]] = ("stats",)  # a run's key covers every other attribute

    def __post_init__(self) -> None:
        super().__init__()
        self.stats: dict[str, float] = {}  # about the latest batch

    @property
    def transform_names(self) -> list[str]:
        """Those that it trains on, which must keep the data's labels."""
        return [getattr(transform, "name", transform) for transform in getattr(self, "transforms", ())]

    def terms(self, model: nn.Module, images: Images, labels: Labels, seeds: Seeds = None) -> Terms:
        """The unweighted penalty under `name`, and any other terms that the same forward passes give."""
        raise NotImplementedError

    def combine(self, terms: Terms) -> Tensor:
        return terms[self.name]

    def forward(self, model: nn.Module, images: Images, labels: Labels) -> Tensor:
        return self.combine(self.terms(model, images, labels))
