"""What every regulariser has in common."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from subreg_lib.shapes import Images, Labels

type Seeds = Sequence[int] | None  # one for each sample


def generators(seeds: Seeds, count: int) -> list[torch.Generator]:
    """One for each sample, so that its draws do not depend on which process has it, or on its neighbours."""
    return [torch.Generator().manual_seed(seed) for seed in seeds or torch.randint(2**62, (count,)).tolist()]


@dataclass(eq=False, kw_only=True)
class Regulariser(nn.Module):
    """A dataclass of settings, which is what a run is keyed on, that maps a model and a batch to a loss."""

    name: ClassVar[str]
    version: ClassVar[int] = 1  # raise when the same settings would train other weights

    def __post_init__(self) -> None:
        super().__init__()
        self.stats: dict[str, float] = {}  # about the latest batch

    def terms(self, model: nn.Module, images: Images, labels: Labels, seeds: Seeds = None) -> dict[str, Tensor]:
        """The unweighted penalty under `name`, and any terms of weight 1 that the same forward passes give."""
        raise NotImplementedError

    def forward(self, model: nn.Module, images: Images, labels: Labels) -> Tensor:
        if images.ndim != 4 or labels.shape != images.shape[:1]:
            raise ValueError(
                "A loss takes (batch, channel, height, width) images and a class index for each, "
                f"not {tuple(images.shape)} and {tuple(labels.shape)}."
            )
        return self.combine(self.terms(model, images, labels))

    def combine(self, terms: dict[str, Tensor]) -> Tensor:
        return terms[self.name]
