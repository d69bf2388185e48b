"""A checkpoint's own resize, crop and normalisation, with boxes following the picture."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.ops import box_area, clip_boxes_to_image
from torchvision.transforms import InterpolationMode, v2

from subreg_lib.checks import check_choice, check_range
from subreg_lib.models import huggingface

MAX_SIDE = 2048


def image_size(size: int | Sequence[int]) -> tuple[int, int]:
    height, width = (size, size) if isinstance(size, int) else size
    for side in (height, width):
        check_range("The image size", side, 2, MAX_SIDE)
    return height, width


@dataclass(frozen=True)
class Preprocessing:
    size: tuple[int, int]  # height, width
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_pct: float = 1.0
    crop_mode: str = "center"
    interpolation: str = "bicubic"

    def __post_init__(self) -> None:
        check_choice("crop_mode", self.crop_mode, ("center", "squash"))

    def normalize(self, picture: Image.Image) -> Tensor:
        pixels = v2.functional.pil_to_tensor(picture.convert("L") if len(self.mean) == 1 else picture)
        return v2.functional.normalize(pixels / 255, list(self.mean), list(self.std))

    def denormalize(self, images: Tensor) -> Tensor:
        """Back to colours in [0, 1]."""
        mean, std = (images.new_tensor(values)[:, None, None] for values in (self.mean, self.std))
        return (images * std + mean).clamp(0, 1)

    def _geometry(self, picture_size: tuple[int, int]) -> tuple[int, int, int, int]:
        """The resized picture's width and height, and the left and top of the crop from it."""
        height, width = (int(side / self.crop_pct) for side in self.size)
        if self.crop_mode == "center":  # keep the aspect ratio and cover the target
            across, down = picture_size
            width, height = max(width, height * across // down), max(height, width * down // across)
        return width, height, round((width - self.size[1]) / 2), round((height - self.size[0]) / 2)

    def window(self, picture_size: tuple[int, int]) -> tuple[float, float, float, float]:
        """(x0, y0, x1, y1): the part of a (width, height) picture, in its own pixels, that the model's input shows."""
        width, height, left, top = self._geometry(picture_size)
        x, y = picture_size[0] / width, picture_size[1] / height
        return left * x, top * y, (left + self.size[1]) * x, (top + self.size[0]) * y

    def for_evaluation(self, picture: Image.Image, boxes: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The model's input, and the (x0, y0, x1, y1) boxes that are still on it, clipped to it."""
        width, height, left, top = self._geometry(picture.size)
        resized = v2.functional.resize(picture, [height, width], InterpolationMode(self.interpolation))
        image = self.normalize(v2.functional.crop(resized, top, left, *self.size))

        boxes = torch.zeros(0, 4) if boxes is None else boxes
        boxes = boxes * torch.tensor([width / picture.width, height / picture.height] * 2)
        boxes = clip_boxes_to_image(boxes - torch.tensor([left, top] * 2), self.size)
        return image, boxes[box_area(boxes) > 0]

    def for_training(self, picture: Image.Image, min_crop: float, flip: bool = True) -> Tensor:
        """A random crop of at least `min_crop` of the area; with `flip`, mirrored half of the time."""
        crop = v2.RandomResizedCrop(self.size, (min_crop, 1.0), interpolation=InterpolationMode(self.interpolation))
        return self.normalize(v2.RandomHorizontalFlip(0.5 * flip)(crop(picture)))


def cfg_of(model: Any) -> dict[str, Any]:
    """timm's record of a model's preprocessing and classes, or the same for a transformers model."""
    if hasattr(model, "pretrained_cfg"):
        return model.pretrained_cfg
    return huggingface.data_config(str(model.name_or_path)) if huggingface.is_transformers(model) else {}


def knows_preprocessing(model: nn.Module) -> bool:
    return "mean" in cfg_of(model)


def preprocessing_of(model: nn.Module) -> Preprocessing:
    if not knows_preprocessing(model):
        raise ValueError(
            f"This {type(model).__name__} does not say how its images are normalised. Call "
            "sr.set_preprocessing(model, size, mean, std), or pass tensors and fill= (the hidden pixel's value)."
        )
    cfg = cfg_of(model)
    embed: Any = getattr(model, "patch_embed", None)
    # timm leaves the checkpoint's size in the config when a ViT is built at another.
    size = embed.img_size if getattr(embed, "strict_img_size", False) and embed.img_size else cfg["input_size"][-2:]
    options = {key: cfg[key] for key in ("crop_pct", "crop_mode", "interpolation") if cfg.get(key)}
    return Preprocessing(image_size(size), tuple(cfg["mean"]), tuple(cfg["std"]), **options)


def set_preprocessing(
    model: nn.Module,
    size: int | Sequence[int],
    mean: Sequence[float],
    std: Sequence[float],
    *,
    crop_pct: float = 1.0,
    crop_mode: str = "center",
    interpolation: str = "bicubic",
) -> None:
    """Tell subreg how a module's pictures are prepared. timm models already know."""
    update_cfg(
        model,
        input_size=(len(mean), *image_size(size)),
        mean=tuple(map(float, mean)),
        std=tuple(map(float, std)),
        crop_pct=crop_pct,
        crop_mode=crop_mode,
        interpolation=interpolation,
    )
    preprocessing_of(model)


def update_cfg(model: Any, **values: Any) -> None:
    """Write to the config that timm's own tools read."""
    model.pretrained_cfg = model.default_cfg = cfg_of(model) | values
