"""A checkpoint's own resize, crop and normalisation, with boxes following the picture."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import cycle, islice, product
from statistics import fmean
from typing import Any

import torch
from PIL import Image
from timm.layers import SpaceToDepth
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
    round_down: bool = False  # where a centred crop falls between pixels: transformers does, timm rounds to even

    def __post_init__(self) -> None:
        check_choice("crop_mode", self.crop_mode, ("center", "squash"))

    def settings(self) -> dict[str, Any]:
        """The fields as runs store and key them."""
        return {name: value for name, value in asdict(self).items() if value is not False}

    def as_cfg(self) -> dict[str, Any]:
        """The fields under timm's names."""
        fields = asdict(self)
        size = fields.pop("size")
        return fields | {"input_size": (len(self.mean), *size), "mean": tuple(self.mean), "std": tuple(self.std)}

    def normalize(self, picture: Image.Image) -> Tensor:
        if len(self.mean) not in (1, 3):
            raise ValueError(f"This model takes {len(self.mean)} channels, which a picture lacks. Give it tensors.")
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
        whole: Any = int if self.round_down else round
        return width, height, whole((width - self.size[1]) / 2), whole((height - self.size[0]) / 2)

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


def _like_processor(processor: Any, channels: int) -> Preprocessing | None:
    """The steps that give a transformers image processor's pixels, if any do. Its settings alone do not tell."""
    mode, generator = "L" if channels == 1 else "RGB", torch.Generator().manual_seed(0)
    noise = [torch.randint(64, 192, (3, *size), generator=generator).byte() for size in ((61, 90), (83, 50), (70, 73))]
    pictures = [v2.functional.to_pil_image(pixels).convert(mode) for pixels in noise]
    plain = [Image.new(mode, (64, 64), colour) for colour in ("black", "white")]
    try:
        black, white, *expected = (processor(p, return_tensors="pt").pixel_values[0] for p in plain + pictures)
        side = processor.size.get("shortest_edge") or processor.size["height"]
        interpolation = Image.Resampling(processor.resample).name.lower()
        (_, height, width), std = black.shape, 1 / (white - black)[:, 0, 0].double()
    except AttributeError, KeyError, TypeError, ValueError:
        return None
    mean, stds = (tuple(float(f"{value:.6g}") + 0 for value in values) for values in (-black[:, 0, 0] * std, std))
    # Some processors resize to their `size`, some to `size / crop_pct`, and LeViT's to `size * 256 / 224`.
    sides = (side, int(side / (getattr(processor, "crop_pct", None) or 1)), int(side * 256 / 224))
    for resized, crop_mode in product(sides, ("center", "squash")):
        crop_pct = 1.0 if resized == height else height / resized - 1e-9
        steps = Preprocessing((height, width), mean, stds, crop_pct, crop_mode, interpolation, round_down=True)
        pairs = zip((steps.for_evaluation(picture)[0] for picture in pictures), expected, strict=True)
        # Pillow's resampling and torchvision's differ by up to 2 levels of 255.
        if all(a.shape == b.shape and ((a - b) * std[:, None, None]).abs().max() < 2.5 / 255 for a, b in pairs):
            return steps
    return None


def cfg_of(model: Any) -> dict[str, Any]:
    """timm's record of a model's preprocessing and classes, or the same for another model."""
    if huggingface.is_transformers(model) and not hasattr(model, "pretrained_cfg"):
        processor = huggingface.processor(str(model.name_or_path))
        steps = processor and _like_processor(processor, channels_of(model) or 3)
        model.pretrained_cfg = steps.as_cfg() if steps else {}
    own = getattr(model, "pretrained_cfg", {})
    # Any other wrapper may normalise the images itself.
    if "mean" not in own and type(model) is nn.Sequential and len(model) and knows_preprocessing(model[0]):
        return preprocessing_of(model[0]).as_cfg() | own
    return own


def channels_of(model: Any) -> int | None:
    """How many channels the model's first layer takes, where that layer is known."""
    if huggingface.is_transformers(model):
        return getattr(model.config, "num_channels", None)
    first: Any = getattr(model, "pretrained_cfg", {}).get("first_conv")
    try:
        channels = model.get_submodule(first if isinstance(first, str) else first[0]).in_channels
    except AttributeError, IndexError, TypeError:
        return None
    folded = channels % 16 == 0 and any(isinstance(module, SpaceToDepth) for module in model.modules())
    return channels // 16 if folded else channels  # TResNet folds 4 x 4 pixels into channels first


def knows_preprocessing(model: nn.Module) -> bool:
    return "mean" in cfg_of(model)


def preprocessing_of(model: nn.Module) -> Preprocessing:
    if not knows_preprocessing(model):
        raise ValueError(
            f"This {type(model).__name__} does not say how its images are normalised. Call "
            "sr.set_preprocessing(model, size, mean, std), or pass tensors and fill= (the hidden pixel's value). "
            "For a weights file, architecture= may instead name the timm checkpoint that it was trained from."
        )
    cfg = cfg_of(model)
    embed: Any = getattr(model, "patch_embed", None)
    # timm leaves the checkpoint's size in the config when a ViT is built at another.
    size = embed.img_size if getattr(embed, "strict_img_size", False) and embed.img_size else cfg["input_size"][-2:]
    options = {key: cfg[key] for key in ("crop_pct", "crop_mode", "interpolation", "round_down") if cfg.get(key)}
    mean, std = tuple(cfg["mean"]), tuple(cfg["std"])
    if (channels := channels_of(model) or len(mean)) != len(mean):
        # As timm adapts a checkpoint's first filters: merged for grey pictures, and repeated for more channels.
        mean, std = ((fmean(v),) if channels == 1 else tuple(islice(cycle(v), channels)) for v in (mean, std))
    return Preprocessing(image_size(size), mean, std, **options)


def update_cfg(model: Any, **values: Any) -> None:
    """Write to the config that timm's own tools read."""
    model.pretrained_cfg = model.default_cfg = cfg_of(model) | values
