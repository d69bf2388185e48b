"""Class activation maps. The explainers and the training losses all start from `activations`."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from subreg_lib.models import vit
from subreg_lib.models.runtime import Classifier, at_least_float32
from subreg_lib.shapes import Images, Labels, Logits, Maps


class Activations(NamedTuple):
    values: Tensor  # A: (batch, channel, rows, columns) at the CAM layer
    gradients: Tensor  # d logit / dA
    logits: Logits


def or_predicted(targets: Labels | None, logits: Logits) -> Labels:
    return logits.argmax(1) if targets is None else targets


def target_sum(logits: Logits, targets: Labels | None) -> Tensor:
    """The sum of the targets' logits, whose gradient is each image's own."""
    return logits.gather(1, or_predicted(targets, logits)[:, None]).sum()


def _last_feature_map(net: Classifier, images: Images) -> nn.Module:
    """The last module to return a map, in a model that does not say where its features end."""
    found = []

    def note(module: nn.Module, _: object, output: object) -> None:
        if isinstance(output, Tensor) and output.ndim == 4 and output[0, 0].numel() > 1:
            found.append(module)

    with ExitStack() as hooks, torch.no_grad():
        for module in net.model.modules():
            hooks.enter_context(module.register_forward_hook(note))
        net(images[:2])
    if not found:
        raise ValueError(f"This {type(net.model).__name__} has no feature map for a CAM. The search accepts any model.")
    return found[-1]


def _tapped(net: Classifier, images: Images, tap: Callable[[Tensor], Tensor]) -> Logits:
    """The logits, with the CAM layer's output passed through `tap`."""
    model = net.model
    if vit.is_vit(model):  # after this norm, no patch token reaches a class-token head
        layer = vit.blocks(model)[-1].norm1
    elif hasattr(model, "forward_features") and hasattr(model, "forward_head"):
        return at_least_float32(model.forward_head(tap(model.forward_features(images.to(net.device, net.dtype)))))
    else:
        layer = _last_feature_map(net, images)
    with layer.register_forward_hook(lambda module, inputs, output: tap(output)):
        return net(images)


def _as_grid(model: Any, images: Images, x: Tensor, prompt_mean: bool = False) -> Tensor:
    if prompt_mean or vit.is_vit(model):
        vit.require_vit(model, "prompt_mean")
        layout = vit.layout(model, images)
        if prompt_mean:  # paper B, 3.1.3
            if not x[:, layout.prompts].numel():
                raise ValueError("prompt_mean needs a prompt-tuned model, and this one has no prompts.")
            x = x + x[:, layout.prompts].mean(1, keepdim=True)
        x = rearrange(x[:, layout.patches], "b (h w) d -> b d h w", h=layout.grid[0])
    elif x.ndim != 4:
        raise ValueError(f"The token layout of a {type(model).__name__} is not known. The search accepts any model.")
    elif getattr(model, "output_fmt", None) == "NHWC":
        x = rearrange(x, "b h w d -> b d h w")
    return at_least_float32(x)


def activations(
    net: Classifier, images: Images, targets: Labels | None, *, differentiable: bool = False, prompt_mean: bool = False
) -> Activations:
    """A and d logit / dA. Unless `differentiable`, nothing before the CAM layer keeps a graph."""
    seen: list[Tensor] = []
    with torch.set_grad_enabled(differentiable), ExitStack() as from_here_on:

        def tap(x: Tensor) -> Tensor:
            from_here_on.enter_context(torch.enable_grad())
            if differentiable:  # fused attention has no second derivative; the earlier blocks can keep it
                from_here_on.enter_context(sdpa_kernel(SDPBackend.MATH))
            seen.append(x if x.requires_grad else x.detach().requires_grad_())
            return seen[-1].clone()  # the next layer may work in place

        logits = _tapped(net, images, tap)
        (gradients,) = torch.autograd.grad(target_sum(logits, targets), seen[-1], create_graph=differentiable)
    values, logits = (seen[-1], logits) if differentiable else (seen[-1].detach(), logits.detach())
    grids = _as_grid(net.model, images, values, prompt_mean), _as_grid(net.model, images, gradients)
    return Activations(*grids, logits)


def gradient_cam(found: Activations, *, pooled: bool = True) -> Maps:
    """relu(sum_c A_c * w_c): w is the gradient's mean over positions (Grad-CAM) or, if not `pooled`, the gradient."""
    weights = found.gradients.mean((2, 3), keepdim=True) if pooled else found.gradients
    return (weights * found.values).sum(1).relu()


def gradcam(net: Classifier, images: Images, targets: Labels | None, prompt_mean: bool = False) -> tuple[Maps, Logits]:
    """Grad-CAM (Selvaraju et al., 2017)."""
    found = activations(net, images, targets, prompt_mean=prompt_mean)
    return gradient_cam(found), found.logits


def gradcam_plus_plus(
    net: Classifier, images: Images, targets: Labels | None, prompt_mean: bool = False
) -> tuple[Maps, Logits]:
    """Grad-CAM++ (Chattopadhay et al., 2018): w_c = sum_ij relu(g) g^2 / (2 g^2 + g^3 sum_ij A)."""
    values, g, logits = activations(net, images, targets, prompt_mean=prompt_mean)
    # The 1e-6 is pytorch-grad-cam's. A ViT's gradients are small enough for it to shape the map.
    denominator = 2 * g**2 + values.sum((2, 3), keepdim=True) * g**3 + 1e-6
    weights = (g.relu() * g**2 / denominator).nan_to_num(0, 0, 0).sum((2, 3), keepdim=True)
    return (weights * values).sum(1).relu(), logits


def scorecam(net: Classifier, images: Images, targets: Labels | None, prompt_mean: bool = False) -> tuple[Maps, Logits]:
    """Score-CAM (Wang et al., 2020): w is the softmax over channels of the logit of the image masked by each one."""
    values, _, logits = activations(net, images, targets, prompt_mean=prompt_mean)
    scores = []
    for image, channels, target in zip(images.to(net.device), values, or_predicted(targets, logits), strict=True):
        for part in channels.split(net.chunk(images)):
            masks = F.interpolate(part[None], image.shape[-2:], mode="bilinear", align_corners=True)[0]
            scores.append(net(image * min_max(masks)[:, None])[:, target])
    weights = torch.cat(scores).view(len(images), -1, 1, 1).softmax(1)
    return (weights * values).sum(1).relu(), logits


def min_max(maps: Tensor) -> Tensor:
    """Each map stretched to [0, 1]; a constant one becomes 0."""
    return peak_to_one(maps - maps.amin((-2, -1), keepdim=True))


def peak_to_one(maps: Tensor) -> Tensor:
    return maps / maps.amax((-2, -1), keepdim=True).clamp(min=torch.finfo(maps.dtype).tiny)
