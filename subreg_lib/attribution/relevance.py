"""AttnLRP (Achtibat et al., 2024): layer-wise relevance propagation through a ViT's attention.

Each rule is a hook that leaves a layer's value as it is, and changes its gradient so that activation x gradient is the
relevance that the rule gives. One backward pass then applies them all.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import Mlp
from torch import Tensor, nn

from subreg_lib.attribution.attention import attentions_of
from subreg_lib.attribution.cam import target_logits
from subreg_lib.checks import check_range
from subreg_lib.models import vit
from subreg_lib.models.runtime import Classifier, at_least_float32
from subreg_lib.shapes import Images, Labels, Logits, Maps


def _through(value: Tensor, route: Tensor) -> Tensor:
    """`value`, with all its relevance handed to `route`."""
    return route * (value / route).nan_to_num(0, 0, 0).detach()


def _identity_rule(activation: nn.Module, inputs: tuple[Tensor], y: Tensor) -> Tensor:
    return _through(y, inputs[0])


def _norm_rule(norm: Any, inputs: tuple[Tensor], y: Tensor) -> Tensor:
    """The division by the deviation takes no relevance."""
    x = inputs[0] - inputs[0].mean(-1, keepdim=True)
    linear = x * (x.detach().square().mean(-1, keepdim=True) + norm.eps).rsqrt() * norm.weight
    return y.detach() + linear - linear.detach()


def _uniform_rule(qkv: nn.Module, inputs: tuple[Tensor], y: Tensor) -> Tensor:
    """A product shares its relevance evenly: half goes to the values, and a quarter each to queries and keys."""
    shares = y.new_tensor([0.25, 0.25, 0.5]).repeat_interleave(y.shape[-1] // 3)
    return y.detach() + shares * (y - y.detach())


def _gamma_rule(gamma: float, linear: Any, inputs: tuple[Tensor], z: Tensor) -> Tensor:
    """The terms x_i w_ij that have the output's sign count 1 + gamma times. They sum to (z + sign(z) |x| |w|) / 2."""
    size = F.linear(inputs[0].abs(), linear.weight.abs(), None if linear.bias is None else linear.bias.abs())
    return _through(z, z + gamma * (z + z.sign() * size) / 2)


def attnlrp(net: Classifier, images: Images, targets: Labels | None, gamma: float = 0.05) -> tuple[Maps, Logits]:
    """The positive relevance of each patch. As in the paper, `gamma` is for the feed-forward layers."""
    check_range("gamma", gamma, 0)
    attentions, mlps = attentions_of(net, "AttnLRP"), [getattr(block, "mlp", None) for block in vit.blocks(net.model)]
    norms = [module for module in net.model.modules() if isinstance(module, nn.LayerNorm)]
    if not norms or not all(type(mlp) is Mlp for mlp in mlps) or net.model.attn_pool is not None:
        raise ValueError("AttnLRP needs layer norms, plain feed-forward layers and no attention pooling.")
    patches: list[Tensor] = []
    with ExitStack() as hooks, torch.enable_grad():

        def start_graph(embed: nn.Module, inputs: object, y: Tensor) -> Tensor:
            patches.append(y.detach().requires_grad_())
            return patches[0]

        rules: list[tuple[Any, Any]] = [(net.model.patch_embed, start_graph), *((norm, _norm_rule) for norm in norms)]
        for attention, mlp in zip(attentions, mlps, strict=True):
            rules += [(attention.qkv, _uniform_rule), (mlp.act, _identity_rule)]  # type: ignore[union-attr]
            rules += [(layer, partial(_gamma_rule, gamma)) for layer in (mlp.fc1, mlp.fc2)]  # type: ignore[union-attr]
        for module, rule in rules:
            hooks.enter_context(module.register_forward_hook(rule))
        logits = net(images)
        (gradient,) = torch.autograd.grad(target_logits(net, logits, targets).sum(), patches)
    relevance = at_least_float32(patches[0].detach() * gradient).sum(-1)
    return relevance.view(len(images), *vit.layout(net.model, images).grid).relu(), logits.detach()
