"""Explainers that read a ViT's attention. They listen to its queries and keys, so fused attention stays on."""

from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange, reduce
from torch import Tensor

from subreg_lib.attribution.cam import min_max, target_logits
from subreg_lib.checks import check_choice, check_range
from subreg_lib.models import vit
from subreg_lib.models.families import no_checkpointing
from subreg_lib.models.prompts import prompt_layout
from subreg_lib.models.runtime import Classifier, at_least_float32
from subreg_lib.shapes import Images, Labels, Logits, Maps


def _listen(hooks: ExitStack, modules: list[Any]) -> list[Tensor]:
    """A list that collects these modules' outputs."""
    outputs: list[Tensor] = []
    for module in modules:
        hooks.enter_context(module.register_forward_hook(lambda m, x, y: outputs.append(at_least_float32(y.detach()))))
    return outputs


def attentions_of(net: Classifier, purpose: str) -> list[Any]:
    vit.require_vit(net.model, purpose)
    attentions = [getattr(block, "attn", None) for block in vit.blocks(net.model)]
    if not all(isinstance(attention, vit.Attention) for attention in attentions):
        raise ValueError(f"{purpose} needs timm's standard attention in every block. Use method='gradcam'.")
    return attentions


def rollout(
    net: Classifier, images: Images, targets: Labels | None, head_fusion: str = "mean", discard: float = 0.0
) -> tuple[Maps, Logits]:
    """Attention rollout (Abnar and Zuidema, 2020): the class token's row of the product of (attention + I) / 2.

    `discard` zeroes that share of each block's weakest attention. The map is the same for every class.
    """
    check_choice("head_fusion", head_fusion, ("mean", "max", "min"))
    check_range("discard", discard, 0, 1)
    attentions = attentions_of(net, "Rollout")
    layout, deep = vit.layout(net.model, images), prompt_layout(net.model)[1]
    with ExitStack() as hooks:
        queries, keys = (_listen(hooks, [getattr(a, name) for a in attentions]) for name in ("q_norm", "k_norm"))
        # Discarding ranks a block's whole attention matrix, so it cannot take the last block's shortcut.
        logits = (Classifier(net.model) if discard else net)(images)

    flow = keys[0].new_zeros(len(images), 1, keys[0].shape[2])
    flow[..., layout.readout] = 1
    for q, k in zip(reversed(queries), reversed(keys), strict=True):
        attention = reduce((q @ k.mT * q.shape[-1] ** -0.5).softmax(-1), "b h q k -> b q k", head_fusion)
        if weakest := int(discard * attention[0].numel()):
            attention = attention * (attention > attention.flatten(1).kthvalue(weakest).values[:, None, None])
        rows = attention.shape[1]  # the last block may have run its prefix queries only
        attention = attention + torch.eye(rows, attention.shape[2], device=net.device)
        flow = flow[..., :rows] @ (attention / attention.sum(-1, keepdim=True))
        if deep:  # these prompts were new at this block, so nothing flows into them
            flow[..., layout.prompts] = 0
    return flow[:, 0, layout.patches].unflatten(1, layout.grid), logits


def grad_eclip(net: Classifier, images: Images, targets: Labels | None) -> tuple[Maps, Logits]:
    """Grad-ECLIP (Zhao et al., 2024) at the last block: relu(s_i * w . v_i).

    w is the gradient at the class token's attention output, and s_i the min-max of cos(q_cls, k_i) over the patches.
    """
    attention = attentions_of(net, "Grad-ECLIP")[-1]
    layout = vit.layout(net.model, images)
    outputs: list[Tensor] = []
    with no_checkpointing(net.model), ExitStack() as hooks:

        def start_graph(module: object, inputs: tuple[Tensor]) -> Tensor:
            hooks.enter_context(torch.enable_grad())
            outputs.append(inputs[0].detach().requires_grad_())
            return outputs[0]

        hooks.enter_context(attention.norm.register_forward_pre_hook(start_graph))
        heard = _listen(hooks, [attention.qkv, attention.q_norm, attention.k_norm])
        total = target_logits(net, logits := net(images), targets).sum()
        w = at_least_float32(torch.autograd.grad(total, outputs[0])[0][:, layout.readout]).sum(1, keepdim=True)

    q, k = (rearrange(x, "b h t d -> b t (h d)") for x in heard[1:])
    v = heard[0].chunk(3, dim=-1)[2]
    similarity = F.cosine_similarity(q[:, layout.readout].mean(1, keepdim=True), k[:, layout.patches], dim=-1)
    relevance = (w * v[:, layout.patches]).sum(-1)
    return (min_max(similarity.unflatten(1, layout.grid)) * relevance.unflatten(1, layout.grid)).relu(), logits.detach()
