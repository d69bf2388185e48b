"""Visual prompt tuning (paper B, 3.1) as extra layers among a timm ViT's blocks."""

from collections import OrderedDict
from typing import Any

import torch
from torch import nn

from subreg_lib.shapes import Tokens

# Shallow prompts start at the scale of a ViT's other learnt tokens. Deep ones that small can stall for most of a run.
SHALLOW_STD, DEEP_STD = 0.02, 1.0


class Prompts(nn.Module):
    """Put learnt tokens between the prefix and the patches, in place of `replaces` earlier prompts."""

    def __init__(self, prefix: int, count: int, dim: int, replaces: int, std: float) -> None:
        super().__init__()
        self.prefix, self.replaces = prefix, replaces
        self.tokens = nn.Parameter(std * torch.randn(count, dim))

    def forward(self, x: Tokens) -> Tokens:
        prompts = self.tokens.to(x.dtype).expand(len(x), -1, -1)
        return torch.cat([x[:, : self.prefix], prompts, x[:, self.prefix + self.replaces :]], dim=1)


class DropPrompts(nn.Module):
    """Take the prompts out again, so that the head pools what it always did."""

    def __init__(self, prefix: int, count: int) -> None:
        super().__init__()
        self.prefix, self.count = prefix, count

    def forward(self, x: Tokens) -> Tokens:
        return torch.cat([x[:, : self.prefix], x[:, self.prefix + self.count :]], dim=1)


def add_prompts(model: Any, count: int, *, deep: bool) -> None:
    """Add prompts in place. The blocks keep their names, so the backbone's state dict still fits."""
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    std = DEEP_STD if deep else SHALLOW_STD
    for index, (name, block) in enumerate(model.blocks.named_children()):
        if deep or index == 0:
            prompts = Prompts(model.num_prefix_tokens, count, model.embed_dim, count if index else 0, std)
            layers[f"prompts{name}"] = prompts.to(next(block.parameters()))
        layers[name] = block
    layers["drop_prompts"] = DropPrompts(model.num_prefix_tokens, count)
    model.blocks = nn.Sequential(layers).train(model.training)


def prompt_layout(model: nn.Module) -> tuple[int, bool]:
    """How many prompts the model has, and whether they are deep."""
    layers = [module for module in model.modules() if isinstance(module, Prompts)]
    return (len(layers[0].tokens), len(layers) > 1) if layers else (0, False)
