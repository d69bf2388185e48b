"""Building a timm model: by name, or around a file of weights."""

import json
import math
import pickle
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from subreg_lib.checks import check_choice
from subreg_lib.models import vit
from subreg_lib.models.heads import head_width, mark_random_head
from subreg_lib.models.preprocessing import channels_of, image_size, preprocessing_of, update_cfg

WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".tar")
_WEIGHT_SOURCES = {"checkpoint_path", "pretrained_cfg", "pretrained_cfg_overlay", "cache_dir"}


def create(name: str, pretrained: bool = True, **options: Any) -> nn.Module:
    architecture, _, tag = name.partition(".")
    if ":" not in name:  # hf-hub: and local-dir: names are timm's to judge
        check_choice("model", architecture, timm.list_models())
        if tag:
            check_choice("model", name, timm.list_pretrained(f"{architecture}.*") or [architecture])
    given = dict(options)
    size = options.get("img_size")
    if size is not None:
        size = image_size(size)
    if size and ":" not in name and not getattr(timm.get_pretrained_cfg(name), "fixed_input_size", True):
        del options["img_size"]  # a CNN takes any size, so only its preprocessing changes
    try:
        with _one_thread() if "patch_size" in options else nullcontext():
            model = timm.create_model(name, pretrained=pretrained, **options)
    except TypeError as error:
        raise ValueError(f"timm cannot build {name} with {options}: {error}") from None
    if size:
        channels = model.pretrained_cfg["input_size"][0]
        update_cfg(model, input_size=(channels, *size))
    if (
        pretrained
        and "checkpoint_path" not in options
        and head_width(model) not in (None, 0, model.pretrained_cfg["num_classes"])
    ):
        mark_random_head(model)
    portable = {key: value for key, value in given.items() if key not in _WEIGHT_SOURCES and _is_json(value)}
    model.subreg_recipe = {"name": name, "pretrained": pretrained and portable == given, "options": portable}
    return model


@contextmanager
def _one_thread() -> Iterator[None]:
    """The last digits of timm's resampled patch embedding depend on the thread count, and a run's key on them."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _is_json(value: object) -> bool:
    try:
        json.dumps(value)
    except TypeError:
        return False
    return True


def recipe(model: Any) -> dict[str, Any]:
    """How to build this architecture again."""
    if hasattr(model, "subreg_recipe"):
        return model.subreg_recipe
    options: dict[str, Any] = {}
    if vit.is_vit(model):
        options = {"img_size": preprocessing_of(model).size, "patch_size": model.patch_embed.patch_size}
    if (channels := channels_of(model)) not in (None, 3):
        options["in_chans"] = channels
    return {"name": model.pretrained_cfg.get("architecture", ""), "pretrained": False, "options": options}


def _read_state(path: Path) -> dict[str, Tensor]:
    """The tensors of a state dict, or of a training checkpoint that holds one. Nothing else is unpickled."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no weights file at {path}.")
    try:
        state = timm.models.load_state_dict(str(path), use_ema=False, weights_only=True)
    except RuntimeError, SafetensorError, pickle.UnpicklingError, EOFError, AttributeError, KeyError, IndexError:
        raise ValueError(
            f"{path} is damaged, or holds Python objects, which are not safe to load. Save tensors alone: "
            "torch.save(model.state_dict(), path)."
        ) from None
    state = timm.models.clean_state_dict(state.get("model_state_dict", state))
    if not state or not all(isinstance(value, Tensor) for value in state.values()):
        raise ValueError(f"{path} holds no state dict: its entries are {', '.join(list(state)[:6])}.")
    while len({name.partition(".")[0] for name in state}) == 1 and all("." in name for name in state):
        state = {name.partition(".")[2]: tensor for name, tensor in state.items()}  # a wrapper's attribute
    return state


def from_weights(path: Path, architecture: str, **options: Any) -> nn.Module:
    """The numbers of classes and channels, and a ViT's square size, are read from the weights unless they are given."""
    state = _read_state(path)
    model: Any = create(architecture, False, **options)
    head = model.pretrained_cfg["classifier"]
    head = f"{head if isinstance(head, str) else head[0]}.weight"
    found = {"num_classes": len(state[head])} if head in state else {}
    first = f"{model.pretrained_cfg['first_conv']}.weight"
    if first in state and (channels := state[first].shape[1]) != model.state_dict()[first].shape[1]:
        found["in_chans"] = channels
    if vit.is_vit(model) and model.pos_embed is not None and "pos_embed" in state:
        patches = model.patch_embed.num_patches + state["pos_embed"].shape[1] - model.pos_embed.shape[1]
        if patches != model.patch_embed.num_patches:
            found["img_size"] = math.isqrt(max(patches, 1)) * model.patch_embed.patch_size[0]
    model = create(architecture, False, **found | options)
    own = model.state_dict()
    misfits = {
        "lacks": [name for name in own if name not in state],
        "has an extra": [name for name in state if name not in own],
        "has another shape for": [name for name in own if name in state and own[name].shape != state[name].shape],
    }
    if faults := [f"{fault} {names[0]} ({len(names)} in all)" for fault, names in misfits.items() if names]:
        raise ValueError(
            f"{path} does not fit {architecture}: it {' and '.join(faults)}. Check the architecture and its keywords."
        )
    model.load_state_dict(state)
    # Where the architecture's public checkpoints were normalised in different ways, and none is named, do not guess.
    cfgs = [timm.get_pretrained_cfg(name) for name in timm.list_pretrained(f"{architecture}.*")]
    if len({(tuple(cfg.mean), tuple(cfg.std)) for cfg in cfgs}) > 1 and not options.keys() & _WEIGHT_SOURCES:
        model.pretrained_cfg = model.default_cfg = {k: v for k, v in model.pretrained_cfg.items() if k != "mean"}
    return model
