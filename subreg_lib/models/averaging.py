"""A control that is flip-stable with no training, at twice the cost of every prediction."""

from torch import nn

from subreg_lib.models.heads import class_count, class_ids
from subreg_lib.models.preprocessing import cfg_of, preprocessing_of
from subreg_lib.models.runtime import Classifier
from subreg_lib.shapes import Images, Logits


class MirrorAveraged(nn.Module):
    """The mean of a model's logits on an image and on its mirror."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.num_classes = model, class_count(model)
        self.pretrained_cfg = cfg_of(model) | {
            "input_size": preprocessing_of(model).size,
            "label_names": class_ids(model),
        }

    def forward(self, images: Images) -> Logits:
        return Classifier(self.model).with_mirrors(images).mean(0)
