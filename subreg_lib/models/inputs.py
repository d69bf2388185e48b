"""From whatever a user has to the tensors that a model takes."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from subreg_lib.data.pictures import as_viewed, read_image
from subreg_lib.models.preprocessing import preprocessing_of
from subreg_lib.shapes import Images


def preprocess(model: nn.Module, image: Any) -> Tensor:
    """A path, PIL image or uint8 array as the (channel, height, width) tensor that the model takes."""
    if isinstance(image, Tensor) and image.is_floating_point() and image.ndim == 3:
        return image.detach()
    if isinstance(image, str | os.PathLike):
        picture = read_image(image)
    elif isinstance(image, Image.Image):
        picture = as_viewed(image)
    elif isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.shape[2:] in ((), (3,), (4,)):
        picture = as_viewed(Image.fromarray(image))
    else:
        found = f"{image.dtype} {tuple(image.shape)}" if hasattr(image, "dtype") else type(image).__name__
        raise ValueError(
            "An image is a path, a PIL image, a uint8 (height, width, 3) array or a normalised float "
            f"(channel, height, width) tensor, not {found}."
        )
    return preprocessing_of(model).for_evaluation(picture)[0]


def as_batch(model: Any, images: Sequence[Any]) -> Images:
    inputs = [preprocess(model, image) for image in images]
    if len(shapes := {tuple(image.shape) for image in inputs}) > 1:
        raise ValueError(f"The images of one call must have one shape, not {sorted(shapes)}.")
    embed = getattr(model, "patch_embed", None)
    if getattr(embed, "strict_img_size", False) and inputs[0].shape[1:] != (size := preprocessing_of(model).size):
        raise ValueError(f"The model takes (channel, {size[0]}, {size[1]}) tensors, not {tuple(inputs[0].shape)}.")
    return torch.stack(inputs)
