"""Transplant: put a class's shortcut on every class's pictures and take it off its own, so that it says nothing."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from subreg_lib.attribution.patches import cell_gains, patch_of
from subreg_lib.batches import load_batch
from subreg_lib.data.images import ImageSet
from subreg_lib.losses.base import Regulariser, Seeds, Terms, generators, takes_batch
from subreg_lib.models.heads import output_indices
from subreg_lib.models.runtime import Classifier, inference, unwrap
from subreg_lib.shapes import Images, Labels

DONORS = 32  # of each class
PASTE, COVER = 0.5, 0.6  # the chances that a picture gets a patch, and that it loses its own
ROUNDS = 2  # the most patches on one picture
MOST, SHARE = 6, 0.4  # a patch has up to this many cells, which gain at least this share of what the best one does


class TransplantLoss(Regulariser):
    """Cross-entropy on pictures that keep their labels while the patches that `start` relies on move among them.

        loss = TransplantLoss(start=model, images=data.train, classes=["ant"])

    Use it in place of the plain cross-entropy, in which the shortcut still pays.
    """

    name = "transplant"
    replaces_cross_entropy = True
    unkeyed = ("stats", "donors", "bank")  # `donated` stands for the last two, wherever the files are

    def __init__(self, *, start: nn.Module, images: ImageSet, classes: Sequence[str], precision: str = "auto") -> None:
        super().__init__()
        if isinstance(classes, str) or not len(classes):
            raise ValueError(
                f"Transplant needs a list of the classes to repair, not {classes!r}. Give those that "
                "sr.find_shortcuts flags: as shortcut_classes in the config, or as classes= of TransplantLoss."
            )
        # `find_shortcuts` takes its donors from the other end, so that it judges a repair on other patches.
        groups = (images.of_class(name).by_class()[0] for name in sorted(set(classes)))
        self.donors = [replace(images, records=group[-DONORS:]) for group in groups]
        self.donated = [part.fingerprint() for part in self.donors]
        self.teacher, self.precision = copy.deepcopy(unwrap(start)).requires_grad_(False), precision

    @cached_property
    def bank(self) -> tuple[Images, Tensor, Labels]:
        """The donors, their cells' gains and their outputs. Not made until needed, since a stored run needs none."""
        found = []
        with inference(self.teacher, self.precision) as net:
            for part in self.donors:
                pictures, labels, _ = load_batch(net.model, part)
                targets = labels.new_tensor(output_indices(net.model, part.classes, net.outputs(pictures)))[labels]
                found.append((pictures, cell_gains(net, pictures, targets), targets))
        pictures, gains, targets = map(torch.cat, zip(*found, strict=True))
        return pictures, gains, targets

    def transplant(self, images: Images, labels: Labels, seeds: Seeds = None) -> Images:
        """The batch as the loss sees it."""
        self.teacher.to(images.device)
        donors, gains, targets = (x.to(images.device) for x in self.bank)
        draws = [torch.rand(1 + ROUNDS, 3, generator=one) for one in generators(seeds, len(images))]
        cover, *rounds = torch.stack(draws, 2).to(images.device)  # each is (lot, image)
        images, repaired = images.detach().clone(), torch.isin(labels, targets)

        if (own := repaired & (cover[0] < COVER)).any():
            with inference(self.teacher, self.precision) as net:
                covered = patch_of(images, cell_gains(net, images[own], labels[own]), MOST, SHARE)
            neighbours = (images * ~repaired[:, None, None, None]).roll(1, 0)  # plain where they may have a cue too
            images[own] = neighbours[own].where(covered, images[own])
        for coin, which, size in rounds[: len(self.donors)]:
            donor = (which * len(donors)).long()
            # Mostly the whole cue, and sometimes a part, since either could be learnt alone.
            patch = patch_of(images, gains[donor], MOST, SHARE + (1 - SHARE) * size[:, None] ** 2)
            images = donors[donor].to(images).where(patch & (coin < PASTE)[:, None, None, None], images)
        return images

    @takes_batch
    def terms(self, model: nn.Module, images: Images, labels: Labels, seeds: Seeds = None) -> Terms:
        return {self.name: F.cross_entropy(Classifier(model)(self.transplant(images, labels, seeds)), labels)}
