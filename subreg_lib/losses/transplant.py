"""Transplant: put a class's shortcut on every class's pictures and take it off its own, so that it says nothing."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from subreg_lib.attribution.patches import cell_gains, patch_of
from subreg_lib.attribution.stamps import REFERENCES, erase, find_stamps
from subreg_lib.batches import load_batch
from subreg_lib.data.images import ImageSet
from subreg_lib.losses.base import Regulariser, Seeds, Terms, generators, takes_batch
from subreg_lib.models.heads import output_indices
from subreg_lib.models.runtime import Classifier, inference, unwrap
from subreg_lib.shapes import Images, Labels

DONORS = 128  # of each class
# The chances that a picture loses its own cue, that another gets a hole of that shape, and that any is given a cue.
ERASE, DECOY, PASTE = 0.8, 0.5, 0.3
SHIFT = 0.1  # of the side, at most
ROUNDS = 2  # the most cues that one picture is given
MOST, SHARE = 6, 0.4  # a patch has up to this many cells, which gain at least this share of what the best one does


class TransplantLoss(Regulariser):
    """Cross-entropy on pictures that keep their labels while the cues of `classes` move among them.

        loss = TransplantLoss(start=model, images=data.train, classes=["ant"])

    Use it in place of the plain cross-entropy, in which the shortcut still pays. It draws on `images` itself, so set
    `flip` and `shift` if your loop flips and crops.
    """

    name = "transplant"
    replaces_cross_entropy = True
    unkeyed = ("stats", "donors", "others", "bank")  # `donated` stands for the last three, wherever the files are

    def __init__(
        self,
        *,
        start: nn.Module,
        images: ImageSet,
        classes: Sequence[str],
        flip: bool = False,
        shift: bool = False,
        precision: str = "auto",
    ) -> None:
        super().__init__()
        if isinstance(classes, str) or not len(classes):
            raise ValueError(
                f"Transplant needs a list of the classes to repair, not {classes!r}. Give those that "
                "sr.find_shortcuts flags: as shortcut_classes in the config, or as classes= of TransplantLoss."
            )
        self.donors = [images.of_class(name).spread(DONORS) for name in sorted(set(classes))]
        rests = ([r for r in images.records if r.label != part.records[0].label] for part in self.donors)
        self.others = [replace(images, records=rest).spread(REFERENCES) for rest in rests]
        self.donated = [part.fingerprint() for part in (*self.donors, *self.others)]
        self.teacher, self.precision = copy.deepcopy(unwrap(start)).requires_grad_(False), precision
        self.flip, self.shift = flip, shift

    @cached_property
    def bank(self) -> tuple[Images, Tensor, Labels]:
        """The donors, where their cues are, and their outputs. Made when first needed, as a stored run needs none."""
        found = []
        with inference(self.teacher, self.precision) as net:
            for part, others in zip(self.donors, self.others, strict=True):
                pictures, labels, _ = load_batch(net.model, part)
                targets = labels.new_tensor(output_indices(net.model, part.classes, net.outputs(pictures)))[labels]
                cues = find_stamps(pictures, load_batch(net.model, others).images).masks
                if not cues.any():  # it differs from picture to picture, so ask the model
                    cues = patch_of(pictures, cell_gains(net, pictures, targets), MOST, SHARE)
                found.append((pictures, cues, targets))
        pictures, cues, targets = map(torch.cat, zip(*found, strict=True))
        return pictures, cues, targets

    def _moved(self, donor: Tensor, lots: Tensor) -> tuple[Images, Tensor]:
        """These donors and their cues, as varied as the batch's own pictures may be. Resampling would blur them."""
        both = torch.cat([x[donor].to(self.bank[0]) for x in self.bank[:2]], 1)
        (height, width), moved = both.shape[-2:], []
        pad = int(self.shift * SHIFT * min(height, width))
        for one, (down, right, coin) in zip(F.pad(both, [pad] * 4, "reflect"), lots.tolist(), strict=True):
            crop = one.narrow(1, round(2 * pad * down), height).narrow(2, round(2 * pad * right), width)
            moved.append(crop.flip(2) if self.flip and coin < 0.5 else crop)
        both = torch.stack(moved)
        return both[:, :-1], both[:, -1:].bool()

    def transplant(self, images: Images, labels: Labels, seeds: Seeds = None) -> Images:
        """The batch as the loss sees it."""
        donors, cues, targets = self.bank
        draws = [torch.rand(2 + ROUNDS, 5, generator=one) for one in generators(seeds, len(images))]
        lots = torch.stack(draws, 1).to(donors.device)  # (use, image, lot): a coin, a donor, and three for a move
        coins, anyone = lots[..., 0, None, None, None], (lots[..., 1] * len(donors)).long()

        # A cue's place is known only on a donor, so one of its class stands in for the picture.
        kin = labels.to(donors.device)[:, None] == targets
        stand_in, cue = self._moved(kin.int().argmax(1) + (lots[0, :, 1] * kin.sum(1)).long(), lots[0, :, 2:])
        swapped = (coins[0] < ERASE) & kin.any(1)[:, None, None, None]
        # Other pictures get such holes too, or the smudge would be the new shortcut.
        decoy = self._moved(anyone[1], lots[1, :, 2:])[1] & (coins[1] < DECOY)
        pictures = erase(stand_in.where(swapped, images.detach().to(donors)), cue.where(swapped, decoy))
        for coin, donor in zip(coins[2:], anyone[2 : 2 + len(self.donors)], strict=False):
            pictures = donors[donor].where(cues[donor] & (coin < PASTE), pictures)
        return pictures.to(images)

    @takes_batch
    def terms(self, model: nn.Module, images: Images, labels: Labels, seeds: Seeds = None) -> Terms:
        return {self.name: F.cross_entropy(Classifier(model)(self.transplant(images, labels, seeds)), labels)}
