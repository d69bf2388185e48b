"""From whatever a user has to the tensors that a model takes."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from subreg_lib.checks import check_choice, check_range
from subreg_lib.data.pictures import as_viewed, read_image
from subreg_lib.models.heads import check_head
from subreg_lib.models.preprocessing import (
    Preprocessing,
    channels_of,
    image_size,
    knows_preprocessing,
    preprocessing_of,
    update_cfg,
)
from subreg_lib.models.runtime import inference, own_random_state, unwrap
from subreg_lib.shapes import Images


def set_preprocessing(
    model: nn.Module,
    size: int | Sequence[int],
    mean: float | Sequence[float],
    std: float | Sequence[float],
    *,
    crop_pct: float = 1.0,
    crop_mode: str = "center",
    interpolation: str = "bicubic",
) -> None:
    """Tell subreg how a module's pictures are prepared: (pixel / 255 - mean) / std, after a resize and a crop."""
    model = unwrap(model)
    counts = [np.size(values) for values in (mean, std) if np.ndim(values)] or [channels_of(model) or 3]
    if len(set(counts)) > 1:
        raise ValueError(f"mean and std must have one value for each channel, not {counts[0]} and {counts[1]}.")
    means, stds = (tuple(np.broadcast_to(np.ravel(values), counts[0]).astype(float).tolist()) for values in (mean, std))
    if not all(0 <= value <= 1 for value in means) or not all(0 < value <= 2 for value in stds):
        raise ValueError(f"mean and std are for pixels in 0..1, so divide those for 0..255 by 255: got {mean}, {std}.")
    check_range("crop_pct", crop_pct, 0.1, 1)
    check_choice("interpolation", interpolation, ("nearest", "bilinear", "bicubic", "box", "hamming", "lanczos"))
    cfg = Preprocessing(image_size(size), means, stds, crop_pct, crop_mode, interpolation).as_cfg()
    with inference(model, "float32") as net, own_random_state(device=net.device):
        try:
            net.model(torch.zeros(2, *cfg["input_size"], device=net.device))
        except (AssertionError, RuntimeError, ValueError) as error:
            raise ValueError(f"The model cannot take images of shape {cfg['input_size']}: {error}") from error
    update_cfg(model, **cfg)


def preprocess(model: nn.Module, image: Any) -> Tensor:
    """A path, PIL image or uint8 array as the (channel, height, width) tensor that the model takes."""
    if isinstance(image, Tensor) and image.is_floating_point() and image.ndim == 3:
        return image.detach()
    if isinstance(image, str | os.PathLike):
        picture = read_image(image)
    elif isinstance(image, Image.Image):
        picture = as_viewed(image)
    elif isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.shape[2:] in ((), (1,), (3,), (4,)):
        picture = as_viewed(Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image))
    else:
        found = f"{image.dtype} {tuple(image.shape)}" if hasattr(image, "dtype") else type(image).__name__
        raise ValueError(
            "An image is a path, a PIL image, a uint8 (height, width, 3) array or a normalised float "
            f"(channel, height, width) tensor, not {found}."
        )
    return preprocessing_of(model).for_evaluation(picture)[0]


def as_batch(model: Any, images: Sequence[Any]) -> Images:
    """A user's images, of any kind, for a model that is about to be explained."""
    check_head(model)
    inputs = [preprocess(model, image) for image in images]
    if len(shapes := {tuple(image.shape) for image in inputs}) > 1:
        raise ValueError(f"The images of one call must have one shape, not {sorted(shapes)}.")
    if tensors := [image for image in images if isinstance(image, Tensor)]:
        check_input(model, torch.stack(tensors))
    return torch.stack(inputs)


def check_input(model: nn.Module, images: Images) -> None:
    """Refuse a batch of tensors that cannot be what the model takes."""
    model = unwrap(model)
    if not images.is_floating_point():
        raise ValueError(f"The model takes normalised float tensors, not {images.dtype}. Use sr.preprocess.")
    if not knows_preprocessing(model) or not len(images):
        return
    steps = preprocessing_of(model)
    strict = getattr(getattr(model, "patch_embed", None), "strict_img_size", False)
    height, width = steps.size if strict else images.shape[2:]
    if images.shape[1:] != (len(steps.mean), height, width):
        raise ValueError(
            f"The model takes (channel, {height}, {width}) tensors with {len(steps.mean)} channels, "
            f"not {tuple(images.shape[1:])}."
        )
    if span := _unnormalised(images.detach(), steps):
        raise ValueError(
            f"These tensors look like pixels in {span}, but the model takes them normalised with mean {steps.mean} and "
            f"std {steps.std}. Use sr.preprocess(model, picture), or sr.set_preprocessing if those are not its own."
        )


def _unnormalised(images: Images, steps: Preprocessing) -> str | None:
    """The range of pixels that these evidently still are. Noise and augmentation may go well past black and white."""
    mean, std = torch.tensor(steps.mean), torch.tensor(steps.std)
    low, high = torch.stack([images.amin((0, 2, 3)), images.amax((0, 2, 3))]).float().cpu()  # of each channel
    darkest, brightest = (low * std + mean).min(), (high * std + mean).max()  # where black is 0 and white is 1
    if 3 < brightest < torch.inf and (darkest > -0.05 or high.max() > 100):  # the latter with a mean taken off
        return "0..255"
    if not (mean.min() > 0.1 and low.min() >= 0 and high.max() <= 1):
        return None
    # A flat or pale picture lies in 0..1 after normalising too. Its 8-bit levels, or its lack of shade, give it away.
    values = images[:, 0].float().unique().cpu()
    raw, normalised = (((255 * v).round() - 255 * v).abs().max() < 0.01 for v in (values, values * std[0] + mean[0]))
    return "0..1" if len(values) > 16 and not normalised and (raw or low.min() < 0.25) else None
