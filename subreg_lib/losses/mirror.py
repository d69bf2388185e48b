"""Mirror consistency: a partly hidden image and its mirror should get the same logits."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from subreg_lib.attribution.regions import Fill, Regions, hidden_pixel, label_maps, renumber
from subreg_lib.attribution.views import hide
from subreg_lib.checks import check_range
from subreg_lib.losses.base import Regulariser, Seeds, generators
from subreg_lib.models.runtime import Classifier
from subreg_lib.shapes import Images, Labels

KEEP_RANGE = (0.08, 0.93)  # each view draws its chance of showing a region from this range


@dataclass(eq=False, kw_only=True)
class MirrorConsistencyLoss(Regulariser):
    """Cross-entropy on randomly masked views and their mirrors, plus `weight` x the mean squared logit difference.

    Equal logits on all such pairs imply equal search paths, and no search is run. Weight 0 is the masked control.
    """

    name, version = "mirror", 2
    weight: float = 5.0
    views: int = 2  # masked pairs an image
    regions: Regions = "grid"
    grid: int | None = None
    fill: Fill = "black"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("weight", self.weight, 0)
        check_range("views", self.views, 1)

    def terms(self, model: nn.Module, images: Images, labels: Labels, seeds: Seeds = None) -> dict[str, Tensor]:
        net = Classifier(model)
        regions = renumber(label_maps(net.model, images, self.regions, self.grid))
        counts = (regions.amax((1, 2)) + 1).tolist()
        keep = torch.zeros(self.views, len(images), max(counts), dtype=torch.bool)
        for i, (count, generator) in enumerate(zip(counts, generators(seeds, len(images)), strict=True)):
            chance = torch.empty(self.views, 1).uniform_(*KEEP_RANGE, generator=generator)
            keep[:, i, :count] = torch.rand(self.views, count, generator=generator) < chance
        regions, keep = regions.repeat(self.views, 1, 1), keep.flatten(0, 1).to(images.device)
        masked = hide(images.repeat(self.views, 1, 1, 1), regions, keep, hidden_pixel(net.model, images, self.fill))
        logits = net(torch.cat([masked, masked.flip(-1)]))
        return {
            self.name: F.mse_loss(logits[: len(masked)], logits[len(masked) :]),
            "masked_cross_entropy": F.cross_entropy(logits, labels.repeat(2 * self.views)),
        }

    def combine(self, terms: dict[str, Tensor]) -> Tensor:
        # Without its cross-entropy the penalty is met by ignoring every masked view.
        return terms["masked_cross_entropy"] + self.weight * terms[self.name]
