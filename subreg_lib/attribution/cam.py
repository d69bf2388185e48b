"""Class activation maps. The explainers and the training losses all start from `activations`."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from subreg_lib.models import vit
from subreg_lib.models.families import Backbone, no_checkpointing
from subreg_lib.models.runtime import Classifier, at_least_float32
from subreg_lib.models.taps import Layer, cam_layers, check_aligned, listen
from subreg_lib.shapes import Images, Labels, Logits, Maps

type Reshape = Callable[[Tensor], Tensor] | None  # from a layer's output to (batch, channel, rows, columns)


class Activations(NamedTuple):
    values: Tensor  # A: (batch, channel, rows, columns) at the CAM layer
    gradients: Tensor  # d logit / dA
    logits: Logits


def or_predicted(targets: Labels | None, logits: Logits) -> Labels:
    return logits.argmax(1) if targets is None else targets


def target_logits(net: Classifier, logits: Logits, targets: Labels | None) -> Tensor:
    """Each image's logit for its target. A model with one logit z has z for class 1 and -z for class 0."""
    return logits.gather(1, or_predicted(targets, logits)[:, None])[:, 0] * (2 if net.one_logit else 1)


def _with_prompt_mean(model: Any, images: Images, x: Tensor) -> Tensor:
    """Paper B, 3.1.3: each token plus the mean of the prompts."""
    vit.require_vit(model, "prompt_mean")
    prompts = x[:, vit.layout(model, images).prompts]
    if not prompts.numel():
        raise ValueError("prompt_mean needs a prompt-tuned model, and this one has no prompts.")
    return x + prompts.mean(1, keepdim=True)


def activations(
    net: Classifier,
    images: Images,
    targets: Labels | None,
    prompt_mean: bool = False,
    layer: Layer = None,
    reshape: Reshape = None,
    *,
    differentiable: bool = False,
) -> Activations:
    """A and d logit / dA. Unless `differentiable`, nothing before a bare model's CAM layer keeps a graph."""
    candidates, seen = cam_layers(net, layer), []
    wrapped = candidates[0].module is not net.model
    if net.stock and (layer is not None or getattr(vit.blocks(net.model)[-1].attn, "gate", None) is not None):
        net = copy.copy(net)
        net.stock = False  # the shortcut calls only some modules, and a gated block's first norm twice
    # A wrapper may run its backbone under no_grad, and then goes back to the mode that it started in.
    with torch.set_grad_enabled(differentiable or wrapped), no_checkpointing(net.model), ExitStack() as hooks:

        def tap(backbone: Backbone, given: Images, output: Any) -> Any:
            x = output[0] if isinstance(output, tuple) else output
            if not isinstance(x, Tensor):
                raise ValueError(f"A CAM layer must return a tensor, not a {type(x).__name__}. Give another layer=.")
            hooks.enter_context(torch.enable_grad())
            if differentiable:  # fused attention has no second derivative; the earlier blocks can keep it
                hooks.enter_context(sdpa_kernel(SDPBackend.MATH))
            x = x if x.requires_grad else x.detach().requires_grad_()
            seen.append((backbone, given, x))
            # A clone, as the next layer may work in place.
            return (x.clone(), *output[1:]) if isinstance(output, tuple) else x.clone()

        for candidate in candidates:
            listen(hooks, candidate, images, tap)
        logits = net(images)
        if len(seen) != 1 or len(seen[0][1]) != len(images):
            raise ValueError("A CAM needs a layer that sees each image once, and this one does not. Give layer=.")
        (backbone, given, x), total = seen[0], target_logits(net, logits, targets).sum()
        reached = total.requires_grad and torch.autograd.grad(total, x, create_graph=differentiable, allow_unused=True)
    if wrapped and layer is None and given is not images:
        check_aligned(images, given)
    x, logits = (x, logits) if differentiable else (x.detach(), logits.detach())
    as_map = reshape or (lambda output: backbone.as_map(output, (given.shape[2], given.shape[3])))
    values = at_least_float32(as_map(_with_prompt_mean(net.model, images, x) if prompt_mean else x))
    if values.ndim != 4 or len(values) != len(images):
        raise ValueError(f"A CAM needs one map for each image, not {tuple(values.shape)}. Give layer= or reshape=.")
    gradient = reached[0] if reached else None
    if gradient is None or (not net.stock and gradient.any() and not as_map(gradient).any()):
        raise ValueError(
            "No gradient reaches the CAM layer's patches: the head does not read them. Give another layer=."
        )
    return Activations(values, at_least_float32(as_map(gradient)), logits)


def gradient_cam(found: Activations, *, pooled: bool = True) -> Maps:
    """relu(sum_c A_c * w_c): w is the gradient's mean over positions (Grad-CAM) or, if not `pooled`, the gradient."""
    weights = found.gradients.mean((2, 3), keepdim=True) if pooled else found.gradients
    return (weights * found.values).sum(1).relu()


def gradcam(net: Classifier, images: Images, targets: Labels | None, **where: Any) -> tuple[Maps, Logits]:
    """Grad-CAM (Selvaraju et al., 2017)."""
    found = activations(net, images, targets, **where)
    return gradient_cam(found), found.logits


def gradcam_plus_plus(net: Classifier, images: Images, targets: Labels | None, **where: Any) -> tuple[Maps, Logits]:
    """Grad-CAM++ (Chattopadhay et al., 2018): w_c = sum_ij relu(g) g^2 / (2 g^2 + g^3 sum_ij A)."""
    values, g, logits = activations(net, images, targets, **where)
    # The 1e-6 is pytorch-grad-cam's. A ViT's gradients are small enough for it to shape the map.
    denominator = 2 * g**2 + values.sum((2, 3), keepdim=True) * g**3 + 1e-6
    weights = (g.relu() * g**2 / denominator).nan_to_num(0, 0, 0).sum((2, 3), keepdim=True)
    return (weights * values).sum(1).relu(), logits


def scorecam(net: Classifier, images: Images, targets: Labels | None, **where: Any) -> tuple[Maps, Logits]:
    """Score-CAM (Wang et al., 2020): w is the softmax over channels of the logit of the image masked by each one."""
    values, _, logits = activations(net, images, targets, **where)
    scores = []
    for image, channels, target in zip(images.to(net.device), values, or_predicted(targets, logits), strict=True):
        for part in channels.split(net.chunk(images)):
            masks = F.interpolate(part[None], image.shape[-2:], mode="bilinear", align_corners=True)[0]
            masked = net.predict(image * min_max(masks)[:, None])
            scores.append(target_logits(net, masked, target.expand(len(part))))
    weights = torch.cat(scores).view(len(images), -1, 1, 1).softmax(1)
    return (weights * values).sum(1).relu(), logits


def min_max(maps: Tensor) -> Tensor:
    """Each map stretched to [0, 1]; a constant one becomes 0."""
    return peak_to_one(maps - maps.amin((-2, -1), keepdim=True))


def peak_to_one(maps: Tensor) -> Tensor:
    return maps / maps.amax((-2, -1), keepdim=True).clamp(min=torch.finfo(maps.dtype).tiny)
