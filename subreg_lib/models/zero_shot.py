"""CLIP and SigLIP as classifiers of whatever classes the user names."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from subreg_lib.models import huggingface
from subreg_lib.models.heads import readable
from subreg_lib.models.kernels import fast_linear
from subreg_lib.models.preprocessing import cfg_of
from subreg_lib.shapes import Images, Logits


class ZeroShot(nn.Module):
    """The model's own `logits_per_image`. The texts are embedded once, and become the rows of a linear head."""

    def __init__(self, model: Any, token_ids: torch.Tensor) -> None:
        super().__init__()
        self.vision_model, self.projection = model.vision_model, getattr(model, "visual_projection", nn.Identity())
        with torch.no_grad(), fast_linear(model.device, model.dtype):
            texts = torch.cat([model.get_text_features(part).pooler_output for part in token_ids.split(64)])
            self.weight = nn.Parameter(model.logit_scale.exp() * F.normalize(texts))
        self.bias, self.num_classes = getattr(model, "logit_bias", None), len(texts)
        self.pretrained_cfg = cfg_of(model)

    def forward(self, images: Images) -> Logits:
        features = self.projection(self.vision_model(pixel_values=images).pooler_output)
        with torch.autocast(images.device.type, enabled=False):  # bfloat16 would round a logit of 30 to an eighth
            return F.linear(F.normalize(features.to(self.weight.dtype)), self.weight, self.bias)


def load_zero_shot(name: str | Path, classes: Sequence[str], template: str = "{}", **options: Any) -> ZeroShot:
    if isinstance(classes, str) or len(classes) < 2:
        raise ValueError(f"A zero-shot classifier needs a list of two or more classes, not {classes!r}.")
    if "{}" not in template:
        raise ValueError(f"template needs a {{}} for the class, as in 'a photo of a {{}}', and {template!r} has none.")
    texts = [template.replace("{}", readable(str(one))) for one in classes]
    return ZeroShot(*huggingface.load_with_texts(name, texts, **options))
