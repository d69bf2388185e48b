"""Where each family of models has its CAM layer, and how a layer's output lies on the picture.

A family is a function in FAMILIES that recognises its own modules by their class or configuration.
"""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from subreg_lib.models import huggingface, vit

type Size = tuple[int, int]


@dataclass(frozen=True)
class Backbone:
    module: Any
    layer: nn.Module | None  # None stands for timm's `forward_features`
    grid: Callable[[Size, int], Size] | None = None  # of the patch tokens, from the input's size and the token count
    channels_last: bool = False

    def as_map(self, x: Tensor, size: Size) -> Tensor:
        """A layer's output for an input of this size, as (batch, channel, rows, columns)."""
        if x.ndim == 3 and self.grid:
            rows, columns = self.grid(size, x.shape[1])
            if 0 < rows * columns <= x.shape[1]:  # class tokens, registers and prompts come first
                return x[:, -rows * columns :].mT.unflatten(2, (rows, columns))
        elif x.ndim == 4 and (not self.grid or x.shape[2:] == self.grid(size, x[0, 0].numel())):
            # The family's usual order, unless only the other has the input's proportions, as inside a ConvNeXt block.
            for maps in (x.movedim(3, 1), x) if self.channels_last else (x, x.movedim(3, 1)):
                down, across = maps.shape[2] / size[0], maps.shape[3] / size[1]
                if abs(down - across) <= 0.2 * max(down, across) + 1 / max(size):
                    return maps
        raise ValueError(
            f"Cannot tell how a layer's output of shape {tuple(x.shape)} lies on the picture. Give another layer=, or "
            "reshape=, a function from that output to (batch, channel, rows, columns)."
        )


def _is(module: nn.Module, package: str, *names: str) -> bool:
    """isinstance for a package's classes, or the named ones, with no need to import it."""
    classes = (cls for cls in type(module).__mro__ if cls.__module__.startswith(package))
    return any(not names or cls.__name__ in names for cls in classes)


def _patch_grid(module: nn.Module) -> Callable[[Size, int], Size]:
    height, width = next(layer for layer in module.modules() if isinstance(layer, nn.Conv2d)).stride
    return lambda size, tokens: (size[0] // height, size[1] // width)


def timm_family(module: Any) -> Backbone | None:
    if not _is(module, "timm.models.", "VisionTransformer", "Eva", "Beit"):
        if not (_is(module, "timm.models.") and hasattr(module, "forward_features")):
            return None
        return Backbone(module, None, channels_last=getattr(module, "output_fmt", None) == "NHWC")
    # After the last block's attention, no patch token reaches a class-token head.
    last = vit.blocks(module)[-1]
    layer = last.norm1 if _is(last, "timm.models.", "Block", "EvaBlock") else getattr(last, "in_norm", None)
    if layer is None:  # no one norm comes first, so take what the block is given
        layers = list(module.blocks)
        layer = [module.norm_pre, *layers][layers.index(last)]
    return Backbone(module, layer, lambda size, tokens: module.patch_embed.dynamic_feat_size(size))


_TORCHVISION_MAPS = ("features", "layer4", "trunk_output", "conv5", "inception5b", "Mixed_7c", "layers")


def torchvision_family(module: Any) -> Backbone | None:
    if _is(module, "torchvision.models.", "VisionTransformer"):
        return Backbone(module, module.encoder.layers[-1].ln_1, _patch_grid(module))
    if _is(module, "torchvision.models.", "SwinTransformer"):
        return Backbone(module, module.norm, channels_last=True)
    if _is(module, "torchvision.models.") and (hasattr(module, "fc") or hasattr(module, "classifier")):
        return next((Backbone(module, getattr(module, n)) for n in _TORCHVISION_MAPS if hasattr(module, n)), None)
    return None


_TRANSFORMERS_VITS = (
    *("vit", "vit_msn", "deit", "beit", "data2vec-vision", "ijepa", "dinov2", "dinov2_with_registers"),
    *("clip_vision_model", "siglip_vision_model"),
)
_TRANSFORMERS_MAPS: dict[str, Callable[[Any], nn.Module]] = {
    **dict.fromkeys(("resnet", "regnet", "convnext", "convnextv2"), lambda base: base.encoder.stages[-1]),
    "bit": lambda base: base.norm,
    "efficientnet": lambda base: base.encoder.top_activation,
    "mobilenet_v2": lambda base: base.conv_1x1,
}


def transformers_family(module: Any) -> Backbone | None:
    kind = module.config.model_type if huggingface.is_transformers(module) else None

    def merged_grid(size: Size, tokens: int) -> Size:
        """Each stage of a Swin halves the grid, after padding it."""
        strides = (module.config.patch_size * 2**stage for stage in range(len(module.config.depths)))
        grids = ((math.ceil(size[0] / stride), math.ceil(size[1] / stride)) for stride in strides)
        return next((grid for grid in grids if math.prod(grid) == tokens), (0, 0))

    if kind in _TRANSFORMERS_VITS:
        first_norms = (".layernorm_before", ".norm1", ".layer_norm1")
        layers = [layer for name, layer in module.named_modules() if name.endswith(first_norms)]
        return Backbone(module, layers[-1], _patch_grid(module))
    if kind in ("swin", "swinv2"):
        return Backbone(module, module.base_model.layernorm, merged_grid)
    return Backbone(module, _TRANSFORMERS_MAPS[kind](module.base_model)) if kind in _TRANSFORMERS_MAPS else None


FAMILIES: list[Callable[[Any], Backbone | None]] = [timm_family, torchvision_family, transformers_family]


def backbones(model: nn.Module) -> list[Backbone]:
    """The outermost modules of a known family: the model itself, or those that it wraps."""
    for family in FAMILIES:
        if found := family(model):
            return [found]
    return [found for child in model.children() for found in backbones(child)]


@contextmanager
def any_size(model: nn.Module) -> Iterator[None]:
    """Let the timm and transformers ViTs in a model take other image sizes for a while."""
    with ExitStack() as stack:
        for module in (found.module for found in backbones(model)):
            stack.enter_context(vit.any_size(module))
            if "interpolate_pos_encoding" in inspect.signature(module.forward).parameters:
                stack.enter_context(module.register_forward_pre_hook(_interpolating, with_kwargs=True))
        yield


def _interpolating(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return args, kwargs | {"interpolate_pos_encoding": True}


@contextmanager
def no_checkpointing(model: nn.Module) -> Iterator[None]:
    """Gradient checkpointing would run a block again in the backward pass, without the hooks that it first had."""
    flags = ("grad_checkpointing", "gradient_checkpointing")  # timm's and transformers'
    switched = [(module, flag) for module in model.modules() for flag in flags if vars(module).get(flag) is True]
    try:
        for module, flag in switched:
            setattr(module, flag, False)
        yield
    finally:
        for module, flag in switched:
            setattr(module, flag, True)
