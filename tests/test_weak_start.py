"""Consistency holds back where the starting model is too unsure to anchor it."""

import pytest
import torch
from torch import nn

import subreg_lib as sr
from subreg_lib.objective import Objective


class Knowing(nn.Module):
    """Gives the first `count` of these pictures their label with this logit, and is undecided on the rest."""

    def __init__(self, like, images, count, logit):
        super().__init__()
        self.pretrained_cfg = like.pretrained_cfg
        self.pictures, labels, _ = sr.load_batch(like, images)
        known = torch.arange(len(labels)) < count
        self.logits = nn.Parameter(logit * nn.functional.one_hot(labels, len(images.classes)) * known[:, None])

    def forward(self, x):
        return self.logits[torch.cdist(x.flatten(1), self.pictures.flatten(1)).argmin(1)]


@pytest.mark.parametrize(
    ("count", "logit", "weight"), [(8, 9.0, 20), (4, 9.0, 20), (3, 9.0, 3), (8, 1.0, 3), (8, -9.0, 3)]
)
def test_the_weight_is_whole_only_if_half_of_the_pictures_are_anchored(start, data, count, logit, weight):
    images, config = data.train.spread(8), sr.Config(consistency_weight=20, precision="float32")
    ((loss, _),) = Objective(Knowing(start, images, count, logit), "consistency", config, images).parts
    assert loss.weight == pytest.approx(weight)
