"""Models from timm, and models to and from a run's folder (docs/runs.md has the format)."""

import hashlib
import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from subreg_lib.checks import check_choice
from subreg_lib.models import vit
from subreg_lib.models.heads import add_mlp_head, class_ids, has_mlp_head
from subreg_lib.models.preprocessing import (
    image_size,
    knows_preprocessing,
    preprocessing_of,
    set_preprocessing,
    update_cfg,
)
from subreg_lib.models.prompts import add_prompts, prompt_layout
from subreg_lib.models.runtime import default_device, inference, own_random_state
from subreg_lib.storage import atomic, digest, read_json, write_json

FORMAT = 1
RECORD, WEIGHTS = "run.json", "model.safetensors"
_WEIGHT_SOURCES = {"checkpoint_path", "pretrained_cfg", "pretrained_cfg_overlay", "cache_dir"}


def load_model(name: str | os.PathLike[str], *, device: str | torch.device | None = None, **options: Any) -> nn.Module:
    """A timm model by name, or the model in a run's folder; in eval mode, and on the GPU if there is one.

    Other keywords go to `timm.create_model`. `pretrained` defaults to True, and `img_size` works for CNNs too.
    """
    path = Path(name).expanduser()
    if isinstance(name, str) and not (path / RECORD).exists() and (":" in name[2:] or path.name == name):
        model = _create(name, **options)
    else:
        model = _load_run(path, options)
    return model.to(device or default_device()).eval()


def _create(name: str, pretrained: bool = True, **options: Any) -> nn.Module:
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
        model = timm.create_model(name, pretrained=pretrained, **options)
    except TypeError as error:
        raise ValueError(f"timm cannot build {name} with {options}: {error}") from None
    if size:
        channels = model.pretrained_cfg["input_size"][0]
        update_cfg(model, input_size=(channels, *size))
    portable = {key: value for key, value in given.items() if key not in _WEIGHT_SOURCES and _is_json(value)}
    model.subreg_recipe = {"name": name, "pretrained": pretrained and portable == given, "options": portable}
    return model


def _is_json(value: object) -> bool:
    try:
        json.dumps(value)
    except TypeError:
        return False
    return True


def _recipe(model: Any) -> dict[str, Any]:
    """How to build this architecture again."""
    if hasattr(model, "subreg_recipe"):
        return model.subreg_recipe
    options = {}
    if vit.is_vit(model):
        options = {"img_size": preprocessing_of(model).size, "patch_size": model.patch_embed.patch_size}
    return {"name": model.pretrained_cfg.get("architecture", ""), "pretrained": False, "options": options}


def _probe(model: nn.Module) -> Tensor:
    """Logits of a fixed pattern. They expose a rebuilt model that has the right shapes but other layers."""
    preprocessing = preprocessing_of(model)
    pattern = torch.empty(1, len(preprocessing.mean), *preprocessing.size)
    pattern = (0.37 * torch.arange(pattern.numel(), dtype=torch.float64)).sin().view_as(pattern)
    with inference(model, "float32") as net:
        return net(pattern)[0, :16].cpu()


def model_digest(model: nn.Module) -> str:
    """Changes with the model's weights, layers, classes or preprocessing."""
    weights = hashlib.sha256()
    for name, tensor in model.state_dict().items():
        weights.update(f"{name}{tensor.dtype}".encode())
        weights.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    preprocessing = asdict(preprocessing_of(model)) if knows_preprocessing(model) else None
    pooling = str(getattr(model, "global_pool", ""))
    return digest(weights.hexdigest(), repr(model), pooling, preprocessing, class_ids(model))


def save_model(model: nn.Module, folder: Path, record: dict[str, Any]) -> None:
    """Write a run. Frozen weights that are still the public checkpoint's are left out."""
    recipe, state = _recipe(model), {name: tensor.cpu().contiguous() for name, tensor in model.state_dict().items()}
    frozen = [name for name, parameter in model.named_parameters() if not parameter.requires_grad]
    shared = []
    if frozen and recipe["pretrained"]:
        with own_random_state():
            public = _create(recipe["name"], **recipe["options"]).state_dict()
        shared = [name for name in frozen if name in public and torch.equal(public[name], state[name])]
    with atomic(folder / WEIGHTS) as scratch:
        save_file({name: tensor for name, tensor in state.items() if name not in shared}, scratch)
    prompts, deep = prompt_layout(model)
    description = {
        **recipe,
        "needs_checkpoint": bool(shared),
        "classes": class_ids(model),
        "preprocessing": asdict(preprocessing_of(model)),
        "mlp_head": has_mlp_head(model),
        "prompts": prompts,
        "deep_prompts": deep,
        "probe": _probe(model).tolist(),
    }
    write_json(folder / RECORD, {"format": FORMAT, "model": description, **record})  # last: it marks the run finished


def read_record(folder: Path) -> dict[str, Any]:
    if not folder.is_dir():
        raise FileNotFoundError(f"There is no run folder at {folder}.")
    if not (folder / RECORD).exists():
        raise FileNotFoundError(f"{folder} has no {RECORD}: it is not a run, or its training has not finished.")
    record = read_json(folder / RECORD)
    if record.get("format") != FORMAT:
        raise ValueError(f"{folder} has run format {record.get('format')}, and this subreg reads {FORMAT}. Upgrade it.")
    return record


def load_weights(model: Any, folder: Path) -> None:
    """Load a finished run into a model of its architecture, and check that it computes what was saved."""
    saved = read_record(folder)["model"]
    try:
        model.load_state_dict(load_file(folder / WEIGHTS), strict=not saved["needs_checkpoint"])
    except SafetensorError as error:
        raise ValueError(f"{folder / WEIGHTS} is damaged: {error}") from None
    except RuntimeError:
        fits = False
    else:
        expected = torch.tensor(saved["probe"])
        fits = bool((_probe(model) - expected).norm() <= 0.01 * expected.norm() + 1e-4)
    if not fits:
        raise ValueError(
            f"{saved['name']} with {saved['options']} is not the model saved in {folder}. "
            "Pass sr.load_model the timm keywords it was built with."
        )
    model.subreg_run = folder


def _load_run(folder: Path, options: dict[str, Any]) -> nn.Module:
    saved = read_record(folder)["model"]
    options = {**saved["options"], **options}
    with own_random_state():
        model: Any = _create(saved["name"], saved["needs_checkpoint"], **options)
        model.reset_classifier(len(saved["classes"]))
        if saved["mlp_head"]:
            add_mlp_head(model)
        if saved["prompts"]:
            add_prompts(model, saved["prompts"], deep=saved["deep_prompts"])
    model.subreg_recipe["pretrained"] = saved["pretrained"]
    set_preprocessing(model, **saved["preprocessing"])
    update_cfg(model, label_names=saved["classes"], num_classes=len(saved["classes"]))
    load_weights(model, folder.resolve())
    return model
