"""What subreg knows about the inside of timm's VisionTransformer: its token layout, and an exact shortcut."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch.nn.functional as F
from timm.layers import Attention, Format, GluMlp, Mlp, PatchEmbed, SwiGLU
from timm.models.deit import VisionTransformerDistilled
from timm.models.vision_transformer import Block, VisionTransformer
from torch import nn

from subreg_lib.models.prompts import DropPrompts, Prompts, prompt_layout
from subreg_lib.shapes import Heads, Images, Logits, Tokens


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


def blocks(model: Any) -> list[Any]:
    return [layer for layer in model.blocks if not isinstance(layer, Prompts | DropPrompts)]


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
        and all(
            type(block) is Block and type(block.attn) is Attention and type(block.mlp) in (Mlp, GluMlp, SwiGLU)
            for block in blocks(model)
        )
        and not any(
            module._forward_hooks or module._forward_pre_hooks or vars(module).keys() & {"forward", "forward_features"}
            for module in model.modules()
        )
    )


def embed(model: Any, images: Images) -> Tokens:
    """Everything before the blocks. Each token depends on its own patch alone."""
    return model.norm_pre(model.patch_drop(model._pos_embed(model.patch_embed(images))))


def classify(model: Any, x: Tokens) -> Logits:
    last = blocks(model)[-1]
    for layer in model.blocks:
        x = _prefix_only(layer, x, model.num_prefix_tokens) if layer is last and has_token_head(model) else layer(x)
    return model.forward_head(model.norm(x))


def _prefix_only(block: Any, x: Tokens, prefix: int) -> Tokens:
    """A block's output for the prefix tokens: a class-token head reads nothing else from the last one."""
    q, k, v = before_attention(block, x)
    dropout = block.attn.attn_drop.p if block.attn.training else 0.0
    mixed = F.scaled_dot_product_attention(q[:, :, :prefix], k, v, dropout_p=dropout)
    return after_attention(block, x[:, :prefix], mixed)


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
