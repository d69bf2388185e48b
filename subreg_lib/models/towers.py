"""Any ViT as an embedding, blocks that read like timm's, and a head: all that a draft needs to know of it.

Only the blocks are read. Whatever comes before and after them is run by the model itself, so wrappers need no code.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models.vision_transformer import EncoderBlock

from subreg_lib.models import vit
from subreg_lib.models.families import backbones
from subreg_lib.models.prompts import prompt_layout
from subreg_lib.models.runtime import Classifier, gradient_at
from subreg_lib.shapes import Images, Logits, Tokens

# transformers' blocks: their two norms and their attention.
_NAMES = {
    **dict.fromkeys(("ViT", "DeiT", "ViTMSN", "IJepa"), ("layernorm_before", "layernorm_after", "attention")),
    **dict.fromkeys(("CLIPEncoder", "SiglipEncoder"), ("layer_norm1", "layer_norm2", "self_attn")),
    **dict.fromkeys(("Dinov2", "Dinov2WithRegisters"), ("norm1", "norm2", "attention")),
}
_NOTHING = nn.Identity()


class Tower(NamedTuple):
    embed: Callable[[Images], Tokens]  # each token depends on its own patch alone
    layers: list[Any]  # blocks, with any prompts between them
    head: Callable[[Tokens], Logits]
    patch: tuple[int, int]
    grid: tuple[int, int]
    prefix: int  # tokens that the embedding puts before the patches
    prompts: int
    token_head: bool  # whether the head reads only the prefix


def tower_of(net: Classifier, images: Images) -> Tower | None:
    """The model's tower for images of this size, if it has one that gives the model's own logits."""
    model = net.model
    if not net.stock:
        # A wrapper may hold more backbones than it runs.
        return next(filter(None, (_by_probing(net, images, one.module) for one in backbones(model))), None)

    def head(x: Tokens) -> Logits:
        return net.as_logits(model.forward_head(model.norm(x)))

    geometry = model.patch_embed.patch_size, vit.layout(model, images).grid, model.num_prefix_tokens
    parts = partial(vit.embed, model), list(model.blocks), head
    return Tower(*parts, *geometry, prompt_layout(model)[0], vit.has_token_head(model))


def _like_timm(block: Any) -> Any:
    """A known block under the names that `vit.before_attention` and `vit.after_attention` read; otherwise None."""
    if vit.is_stock_block(block) or vit.is_prompt(block):
        return block
    if type(block) is EncoderBlock:
        norm1, norm2, own = block.ln_1, block.ln_2, block.self_attention
        qkv: Any = partial(F.linear, weight=own.in_proj_weight, bias=own.in_proj_bias)
    elif type(block).__module__.startswith("transformers.") and (names := _NAMES.get(type(block).__name__[:-5])):
        norm1, norm2, own = (getattr(block, name) for name in names)

        def qkv(x: Tokens) -> Tokens:
            return torch.cat([own.q_proj(x), own.k_proj(x), own.v_proj(x)], 2)
    else:
        return None
    heads = getattr(own, "num_heads", None) or own.num_attention_heads
    attn = {"qkv": qkv, "num_heads": heads, "proj": getattr(own, "o_proj", None) or own.out_proj}
    attn |= dict.fromkeys(("q_norm", "k_norm", "norm", "proj_drop"), _NOTHING)
    rest = {f"ls{n}": getattr(block, f"layer_scale{n}", _NOTHING) for n in (1, 2)}
    rest |= dict.fromkeys(("drop_path1", "drop_path2"), _NOTHING)
    return SimpleNamespace(norm1=norm1, attn=SimpleNamespace(**attn), norm2=norm2, mlp=block.mlp, **rest)


def _by_probing(net: Classifier, images: Images, backbone: nn.Module) -> Tower | None:
    stacks = [module for module in backbone.modules() if isinstance(module, nn.Sequential | nn.ModuleList)]
    stacks = [stack for stack in stacks if len(stack) and all(map(_like_timm, stack))]
    convolutions = [module for module in backbone.modules() if isinstance(module, nn.Conv2d)]
    if len(stacks) != 1 or len(convolutions) != 1 or vit.is_altered(stacks[0]):
        return None

    def around(images: Images, output: Tokens | None = None) -> tuple[Tokens, Logits]:
        """Run the model with its blocks cut out: what they were given, and the logits had they returned `output`."""
        given = []

        def skip(hidden_states: Tokens, *_: Any, **__: Any) -> Tokens:
            given.append(hidden_states)
            return hidden_states if output is None else output

        with ExitStack() as undo:
            for layer in stacks[0]:
                layer.forward = skip
                undo.callback(delattr, layer, "forward")
            logits = net(images)
        return given[0] if given else images.new_zeros(0, 0, 0), logits

    def head(x: Tokens) -> Logits:
        whole = F.pad(x, (0, 0, 0, tokens.shape[1] - x.shape[1]))  # a token head is given the prefix alone
        return around(images.new_zeros(len(x), *images.shape[1:]), whole)[1]

    # A fixed pattern, and a copy with its second patch changed. That must change the second patch's token alone,
    # which it does not if a wrapper moves or resizes the picture.
    height, width = convolutions[0].stride
    rows, columns = images.shape[2] // height, images.shape[3] // width
    pair = (0.37 * torch.arange(images[0].numel())).sin().view_as(images[0]).to(images).repeat(2, 1, 1, 1)
    pair[1, :, :height, width : 2 * width] *= -1
    tokens = torch.cat([around(one)[0] for one in pair.split(1)])  # a chunk may be one picture
    prefix = tokens.shape[1] - rows * columns
    moved = (tokens[0] - tokens[1]).norm(dim=1) if len(tokens) == 2 else tokens.new_zeros(1)
    if prefix < 0 or (moved > 0.01 * moved.max()).nonzero().flatten().tolist() != [prefix + 1]:
        return None

    layers, x = list(map(_like_timm, stacks[0])), tokens[:1]
    for layer in layers:
        mixed = None if vit.is_prompt(layer) else vit.attend(*vit.before_attention(layer, x))
        x = layer(x) if mixed is None else vit.after_attention(layer, x, mixed)
    ours, theirs, gradient = head(x), net(pair[:1]), gradient_at(x, lambda x: head(x).square())
    coarse = net.dtype.itemsize < 4 or torch.is_autocast_enabled(net.device.type)
    if gradient is None or not (ours - theirs).norm() <= (0.05 if coarse else 1e-3) * theirs.norm():
        return None
    shape = (height, width), (rows, columns), prefix, prompt_layout(net.model)[0], not gradient[:, prefix:].any()
    return Tower(lambda images: around(images)[0], layers, head, *shape)
