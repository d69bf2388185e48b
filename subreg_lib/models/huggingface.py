"""Image classifiers from Hugging Face transformers, which is imported only when one is used."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from PIL import Image
from torch import nn

PREFIX = "transformers:"


def is_transformers(model: nn.Module) -> bool:
    return any(cls.__name__ == "PreTrainedModel" for cls in type(model).__mro__)


def _library() -> Any:
    try:
        import transformers
    except ImportError:
        raise ImportError("This model needs Hugging Face transformers: pip install transformers") from None
    return transformers


def load(name: str | Path, **options: Any) -> Any:
    return _library().AutoModelForImageClassification.from_pretrained(name, trust_remote_code=False, **options)


@cache
def processor(name: str) -> Any:
    """The image processor published with a model, if there is one."""
    try:
        return _library().AutoImageProcessor.from_pretrained(name, trust_remote_code=False) if name else None
    except OSError, ValueError:
        return None


def data_config(name: str) -> dict[str, Any]:
    """The model's image processor in timm's terms; empty if there is none, or it does more than timm's can."""
    settings = processor(name).to_dict() if processor(name) else {}
    size, crop = settings.get("size") or {}, settings.get("do_center_crop") and settings.get("crop_size")
    side = size.get("shortest_edge") or size.get("height")
    unusual = settings.get("do_flip_channel_order") or settings.get("rescale_offset") or settings.get("include_top")
    if not side or unusual or not settings.get("do_rescale") or abs(255 * settings["rescale_factor"] - 1) > 1e-6:
        return {}
    shape = crop or {"height": side, "width": size.get("width") or side}
    crop_pct, centred = shape["height"] / side - 1e-9 * bool(crop), bool(size.get("shortest_edge"))
    if settings.get("crop_pct"):  # ConvNeXt's rule, which ResNet's processor shares
        crop_pct, centred = (settings["crop_pct"], True) if side < 384 else (1.0, False)
    mean, std = (settings["image_mean"], settings["image_std"]) if settings.get("do_normalize") else ([0] * 3, [1] * 3)
    return {
        "input_size": (3, shape["height"], shape["width"]),
        "mean": tuple(mean),
        "std": tuple(std),
        "crop_pct": crop_pct,
        "crop_mode": "center" if centred else "squash",
        "interpolation": Image.Resampling(settings["resample"]).name.lower(),
    }


def label_names(model: Any) -> list[str] | None:
    names = [model.config.id2label[index] for index in range(model.config.num_labels)]
    return None if names[0] == "LABEL_0" else names


def name_labels(model: Any, classes: Sequence[str]) -> None:
    model.config.id2label = dict(enumerate(classes))
    model.config.label2id = {name: index for index, name in enumerate(classes)}
    model.num_labels = len(classes)


def heads(model: Any) -> list[nn.Module]:
    """The linear layers outside the backbone."""
    outside = (child for child in model.children() if child is not model.base_model)
    return [layer for child in outside for layer in child.modules() if isinstance(layer, nn.Linear)]


def processor_for(
    size: tuple[int, int],
    mean: Sequence[float],
    std: Sequence[float],
    crop_pct: float,
    crop_mode: str,
    interpolation: str,
) -> Any:
    """The reverse of `data_config`."""
    height, width = (int(side / crop_pct) for side in size)
    return _library().BitImageProcessor(
        size={"shortest_edge": height} if crop_mode == "center" else {"height": height, "width": width},
        crop_size={"height": size[0], "width": size[1]},
        resample=Image.Resampling[interpolation.upper()],
        image_mean=list(mean),
        image_std=list(std),
    )
