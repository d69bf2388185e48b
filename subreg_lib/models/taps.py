"""Listening to a model's CAM layer during a pass, whether the model is bare or wrapped."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from subreg_lib.checks import check_choice
from subreg_lib.models.families import Backbone, backbones
from subreg_lib.models.runtime import Classifier
from subreg_lib.shapes import Images

type Layer = str | nn.Module | None


def cam_layers(net: Classifier, layer: Layer) -> list[Backbone]:
    """The named layer, or that of each backbone, since a wrapper may hold more of them than it runs."""
    found = backbones(net.model)
    if layer is None:
        if not found:
            raise ValueError(
                f"This {type(net.model).__name__} has no CAM layer that subreg knows. Give layer=, the name of its "
                "last feature map in model.named_modules(). The search accepts any model."
            )
        return found
    if isinstance(layer, nn.Module):  # by its name, as the model that runs may be a copy
        layer = next((name for name, module in net.original.named_modules() if module is layer), "of another model")
    modules = dict(net.model.named_modules(remove_duplicate=False))
    check_choice("layer", layer, modules)
    owner = next((one for one in found if modules[layer] in one.module.modules()), Backbone(net.model, None))
    return [Backbone(owner.module, modules[layer], owner.grid, owner.channels_last)]


def listen(hooks: ExitStack, backbone: Backbone, images: Images, tap: Callable[[Backbone, Images, Any], Any]) -> None:
    """Until `hooks` closes, replace the layer's output by tap(backbone, what the backbone was given, output)."""
    module, given = backbone.module, [images]

    def note(_: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given.extend([x for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and x.ndim == 4][:1])

    def features(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        note(module, args, kwargs)
        output = original(*args, **kwargs)
        return tap(backbone, given[-1], output) if backbone.layer is None else output

    hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
    if hasattr(module, "forward_features"):  # a method, which takes no hook; wrappers often call it directly
        hooks.callback(vars(module).update, {k: v for k, v in vars(module).items() if k == "forward_features"})
        module.forward_features = partial(features, module.forward_features)
        hooks.callback(delattr, module, "forward_features")
    if backbone.layer is not None:
        hooks.enter_context(backbone.layer.register_forward_hook(lambda _, __, y: tap(backbone, given[-1], y)))


@torch.no_grad()
def check_aligned(images: Images, given: Images) -> None:
    """A wrapper may recolour or resize the images. If it moves them, the backbone's map is not theirs."""
    resized = F.interpolate(images.to(given.device).float(), given.shape[-2:], mode="bilinear", antialias=True)
    ours, theirs = (x.flatten(2).double() for x in (resized, given))  # (batch, channel, pixel)
    varied = (ours.std(2) > 1e-4).any(1)
    ours, theirs = (F.normalize(x - x.mean(2, keepdim=True), dim=2) for x in (ours, theirs))
    correlation = (ours @ theirs.mT).abs().amax((1, 2))  # of the two most alike channels
    if (varied & (correlation < 0.98)).any():
        raise ValueError(
            "This model changes the picture before its backbone sees it, so the backbone's map may not line up. "
            "Explain it without that step or, if the step neither crops nor moves the picture, give layer=."
        )
