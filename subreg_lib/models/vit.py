"""What subreg knows about the inside of timm's VisionTransformer: its token layout, and an exact shortcut."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from timm.layers import Attention, Format, GluMlp, Mlp, PatchEmbed, SwiGLU
from timm.models.deit import VisionTransformerDistilled
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

from subreg_lib.models.prompts import DropPrompts, Prompts, prompt_layout
from subreg_lib.shapes import Heads, Images, Logits, Tokens

_METHODS = {"forward", "forward_features", "forward_head"}
_PLAIN_HEADS = (nn.Linear, Mlp, nn.Identity)  # any other may end in a softmax
MAX_UNFUSED_KEYS = 600  # unfused attention keeps a matrix of this size squared for each head


class Layout(NamedTuple):
    """Where each kind of token is inside the blocks: prefix, prompts, patches."""

    prompts: slice
    patches: slice
    readout: slice  # the class token, or the patches under a pooling head
    grid: tuple[int, int]


def is_vit(model: nn.Module) -> bool:
    return isinstance(model, VisionTransformer)


def require_vit(model: nn.Module, purpose: str) -> None:
    if not is_vit(model):
        raise ValueError(f"{purpose} needs a timm VisionTransformer, not a {type(model).__name__}.")


def is_prompt(layer: object) -> bool:
    return isinstance(layer, Prompts | DropPrompts)


def blocks(model: Any) -> list[Any]:
    return [layer for layer in model.blocks if not is_prompt(layer)]


def layout(model: Any, images: Images) -> Layout:
    prefix = model.num_prefix_tokens
    first_patch = prefix + prompt_layout(model)[0]
    patches = slice(first_patch, None)
    grid = model.patch_embed.dynamic_feat_size(images.shape[-2:])
    return Layout(slice(prefix, first_patch), patches, slice(0, 1) if has_token_head(model) else patches, grid)


def has_token_head(model: Any) -> bool:
    return model.global_pool == "token" and model.attn_pool is None


def is_stock(model: Any) -> bool:
    """Whether `classify(embed(x))` is `model(x)`: timm's own parts, with no hook or patched method to skip."""
    return (
        type(model) in (VisionTransformer, VisionTransformerDistilled)
        and type(model.patch_embed) is PatchEmbed
        and not model.grad_checkpointing
        and type([*model.head.modules()][-1] if type(model.head) is nn.Sequential else model.head) in _PLAIN_HEADS
        and all(map(is_stock_block, blocks(model)))
        and not is_altered(model)
    )


def is_stock_block(block: Any) -> bool:
    return type(block) is Block and type(block.attn) is Attention and type(block.mlp) in (Mlp, GluMlp, SwiGLU)


def is_altered(model: nn.Module) -> bool:
    """Whether any part has a hook or a patched method."""
    return any(m._forward_hooks or m._forward_pre_hooks or vars(m).keys() & _METHODS for m in model.modules())


def embed(model: Any, images: Images) -> Tokens:
    """Everything before the blocks. Each token depends on its own patch alone."""
    return model.norm_pre(model.patch_drop(model._pos_embed(model.patch_embed(images))))


def classify(model: Any, x: Tokens) -> Logits:
    last = blocks(model)[-1]
    for layer in model.blocks:
        if not isinstance(layer, Block):
            x = layer(x)
            continue
        q, k, v = before_attention(layer, x)
        if layer is last and has_token_head(model):  # such a head reads nothing else from the last block
            x, q = x[:, : model.num_prefix_tokens], q[:, :, : model.num_prefix_tokens]
        x = after_attention(layer, x, attend(q, k, v, dropout=layer.attn.attn_drop.p * layer.attn.training))
    return model.forward_head(model.norm(x))


def attend(q: Heads, k: Heads, v: Heads, mask: Tensor | None = None, dropout: float = 0.0) -> Heads:
    """Attention, with an additive mask. In bfloat16 on a CPU, two matrix products beat the fused kernel."""
    if not (q.is_cpu and q.dtype == v.dtype == torch.bfloat16 and k.shape[2] <= MAX_UNFUSED_KEYS) or dropout:
        return F.scaled_dot_product_attention(q, k, v, mask, dropout)
    # (batch x head, query, key). Each operand is made contiguous once, and the scale costs no pass of its own.
    scores = torch.baddbmm(q.new_zeros(()), q.flatten(0, 1), k.flatten(0, 1).mT, beta=0, alpha=q.shape[-1] ** -0.5)
    scores = scores.unflatten(0, q.shape[:2])
    return (scores if mask is None else scores.add_(mask)).softmax(-1) @ v


def before_attention(block: Any, x: Tokens) -> tuple[Heads, Heads, Heads]:
    """A stock block's queries, keys and values."""
    attn = block.attn
    q, k, v = attn.qkv(block.norm1(x)).unflatten(2, (3, attn.num_heads, -1)).permute(2, 0, 3, 1, 4)
    return attn.q_norm(q), attn.k_norm(k), v


def after_attention(block: Any, x: Tokens, mixed: Heads) -> Tokens:
    """A stock block's output, from its input and what attention made of it. Each token is on its own from here."""
    attn = block.attn
    mixed = attn.norm(mixed.transpose(1, 2).flatten(2))
    if getattr(attn, "gate", None) is not None:
        mixed = mixed * attn.gate(block.norm1(x)).sigmoid()
    x = x + block.drop_path1(block.ls1(attn.proj_drop(attn.proj(mixed))))
    return x + block.drop_path2(block.ls2(block.mlp(block.norm2(x))))


@contextmanager
def any_size(model: Any) -> Iterator[None]:
    """Let a ViT take other image sizes for a while, by timm's resampling of the position embedding."""
    if not is_vit(model) or model.dynamic_img_size:
        yield
        return
    patches = model.patch_embed
    before = patches.strict_img_size, patches.flatten, patches.output_fmt
    model.dynamic_img_size = True
    patches.strict_img_size, patches.flatten, patches.output_fmt = False, False, Format.NHWC
    try:
        yield
    finally:
        model.dynamic_img_size = False
        patches.strict_img_size, patches.flatten, patches.output_fmt = before
