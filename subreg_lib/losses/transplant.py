"""Transplant: put a class's shortcut on every class's pictures and take it off its own, so that it says nothing."""

import copy
from collections.abc import Sequence
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from subreg_lib.attribution.patches import first_picks
from subreg_lib.batches import load_batch
from subreg_lib.data.images import ImageSet
from subreg_lib.losses.base import Regulariser, Seeds, Terms, generators, takes_batch
from subreg_lib.models.heads import output_indices
from subreg_lib.models.runtime import Classifier, inference, unwrap
from subreg_lib.shapes import Images, Labels

DONORS = 24  # of each class
PASTE, COVER = 0.5, 0.6


class TransplantLoss(Regulariser):
    """Cross-entropy on pictures whose labels stay while the patches that `start` relies on are moved among them.

    loss = TransplantLoss(start=model, images=data.train, classes=["ant"])
    """

    name = "transplant"
    unkeyed = ("stats", "donors", "bank")  # `donated` stands for the last two, wherever the files are

    def __init__(self, *, start: nn.Module, images: ImageSet, classes: Sequence[str], precision: str = "auto") -> None:
        super().__init__()
        if isinstance(classes, str) or not len(classes):
            raise ValueError(
                f"Transplant needs a list of the classes to repair, not {classes!r}. Give those that "
                "sr.find_shortcuts flags: as shortcut_classes in the config, or as classes= of TransplantLoss."
            )
        self.donors = [images.of_class(name).spread(DONORS) for name in sorted(set(classes))]
        self.donated = [part.fingerprint() for part in self.donors]
        self.teacher, self.precision = copy.deepcopy(unwrap(start)).requires_grad_(False), precision

    @cached_property
    def bank(self) -> tuple[Images, Tensor, Labels]:
        """The donors, their patches and their outputs. Not searched until needed, since a stored run needs none."""
        found = []
        with inference(self.teacher, self.precision) as net:
            for part in self.donors:
                pictures, labels, _ = load_batch(net.model, part)
                targets = labels.new_tensor(output_indices(net.model, part.classes, net.outputs(pictures)))[labels]
                found.append((pictures, first_picks(net, pictures, targets), targets))
        pictures, patches, targets = map(torch.cat, zip(*found, strict=True))
        return pictures, patches, targets

    def transplant(self, images: Images, labels: Labels, seeds: Seeds = None) -> Images:
        """The batch as the loss sees it."""
        self.teacher.to(images.device)
        donors, patches, targets = (x.to(images.device) for x in self.bank)
        lots = torch.stack([torch.rand(4, generator=one) for one in generators(seeds, len(images))]).to(images.device)
        images, donor = images.detach().clone(), (lots[:, 0] * len(donors)).long()
        if len(own := (torch.isin(labels, targets) & (lots[:, 2] < COVER)).nonzero()[:, 0]):
            with inference(self.teacher, self.precision) as net:
                covered = first_picks(net, images[own], labels[own])
            images[own] = images.roll(1, 0)[own].where(covered, images[own])
        return donors[donor].where(patches[donor] & (lots[:, 3, None, None, None] < PASTE), images)

    @takes_batch
    def terms(self, model: nn.Module, images: Images, labels: Labels, seeds: Seeds = None) -> Terms:
        return {self.name: F.cross_entropy(Classifier(model)(self.transplant(images, labels, seeds)), labels)}
