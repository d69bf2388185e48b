"""Which transforms keep a data set's labels, as far as a model can show. Only those are trained on unasked."""

from typing import NamedTuple

import torch
from torch import nn

from subreg_lib.batches import load_batches
from subreg_lib.data.images import ImageSet
from subreg_lib.models.runtime import inference
from subreg_lib.transforms import FLIP, Transform

MIN_CROP = 0.5
PER_CLASS = 16  # pictures to try
KNOWN = 0.75  # a model that gets fewer of some class right may be blind to the very thing that a transform changes
# The smallest crops, in opposite corners.
_CROPS = [Transform.affine("crop", zoom=MIN_CROP**-0.5, shift=(s, s)) for s in (0.207, -0.207)]


class LabelsChangeError(ValueError):
    """A method needs a transform that changes this data's labels."""


class Evidence(NamedTuple):
    knows_classes: bool
    lost_to_flip: list[str]  # the classes that the model stops recognising
    lost_to_crop: list[str]


def gather_evidence(model: nn.Module, images: ImageSet) -> Evidence:
    """A class is lost if a transform more than halves its recognised pictures, and one or two cannot explain it."""
    images = images.spread(PER_CLASS * len(images.classes))
    counts = torch.zeros(2 + 1 + len(_CROPS), len(images.classes))  # pictures, then those recognised in each view
    with inference(model) as net:
        for inputs, labels, _ in load_batches(net.model, images.parts(16)):
            views = [inputs, *(transform(inputs) for transform in (FLIP, *_CROPS))]
            right = torch.stack([labels >= 0, *(net.predict(view).argmax(1) == labels for view in views)])
            counts.index_add_(1, labels.cpu(), right.float().cpu())
    pictures, plain, moved = counts[0], counts[1], counts[2:]
    lost = (moved < plain / 2) & (moved <= plain - plain.clamp(2, 3))

    def names(mask: torch.Tensor) -> list[str]:
        return [images.classes[label] for label in mask.nonzero()[:, 0].tolist()]

    return Evidence(bool((plain >= KNOWN * pictures).all()), names(lost[0]), names(lost[1:].any(0)))
