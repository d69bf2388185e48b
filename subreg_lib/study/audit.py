"""What notebook 12 starts from: the user's model and pictures, loaded from its parameters."""

from typing import Any

from pydantic import validate_call
from torch import nn

import subreg_lib as sr
from subreg_lib import cost
from subreg_lib.data.text import read_text
from subreg_lib.models.heads import class_ids, is_general


@validate_call  # papermill passes `false` and numbers as text
def load_subject(
    *,
    images: Any,
    boxes: Any,
    labels: bool,
    model: Any,
    architecture: str | None,
    img_size: int | None,
    classes: list[Any] | str | None,
    settings: dict[str, Any],
) -> tuple[nn.Module, sr.Dataset]:
    """A model with ImageNet's head, or none, first learns the data's classes if it lacks them."""
    data = sr.load_dataset(str(images), boxes=boxes, labels=labels)
    if not len(data.test):
        raise ValueError(f"There are no test images to audit in {data}: each class needs two or more pictures.")
    data.test.check_readable()
    if isinstance(classes, str):
        classes = [line.strip() for line in read_text(classes).splitlines() if line.strip()]
    config = sr.Config.from_profile("cub20", "baseline", **settings)
    options = settings.get("model_options", {}) | ({"img_size": img_size} if img_size else {})
    network = sr.load_model(model or config.model, architecture=architecture, classes=classes, **options)
    if is_general(network) and not set(data.classes) <= set(class_ids(network) or ()) and len(data.classes) > 1:
        print(f"The model does not know these {len(data.classes)} classes, so it is fine-tuned on them first.")
        cost.announce_training(network, data, "baseline", config)
        network = sr.train(network, data, "baseline", config)
    return network, data
