"""`sr.load_model`, and models to and from a run's folder (docs/runs.md has the format)."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from subreg_lib.models import huggingface
from subreg_lib.models.building import WEIGHT_SUFFIXES, create, from_weights, recipe
from subreg_lib.models.heads import (
    add_mlp_head,
    class_ids,
    has_mlp_head,
    head_width,
    heads,
    mark_random_head,
    name_classes,
)
from subreg_lib.models.outputs import is_multi_label, scores_in, set_multi_label
from subreg_lib.models.preprocessing import Preprocessing, knows_preprocessing, preprocessing_of, update_cfg
from subreg_lib.models.prompts import add_prompts, prompt_layout
from subreg_lib.models.runtime import inference, own_random_state
from subreg_lib.models.zero_shot import load_zero_shot
from subreg_lib.parallel import own_device
from subreg_lib.storage import atomic, digest, read_json, write_json

FORMAT = 1
RECORD, WEIGHTS = "run.json", "model.safetensors"


def load_model(
    name: str | os.PathLike[str],
    *,
    architecture: str | None = None,
    classes: Sequence[str] | None = None,
    multi_label: bool | None = None,
    device: str | torch.device | None = None,
    **options: Any,
) -> nn.Module:
    """A model in eval mode, on the GPU if there is one. docs/api.md lists what `name` can be.

    A weights file needs its `architecture`, a timm name. `classes` names the outputs, in order; `multi_label` says that
    they are independent. CLIP and SigLIP take any `classes`, as texts to compare with. Other keywords go to
    `timm.create_model`: `pretrained` defaults to True, and `img_size` works for CNNs too.
    """
    path, text = Path(name).expanduser(), isinstance(name, str)
    if architecture is not None:
        model = from_weights(path, architecture, **options)
    elif path.is_file() or path.suffix in WEIGHT_SUFFIXES:
        raise ValueError(f"{name} needs its architecture, as in architecture='deit_tiny_patch16_224'.")
    elif (path / RECORD).exists():
        model = _load_run(path, options)
    elif (path / "config.json").exists():
        by_timm = "pretrained_cfg" in read_json(path / "config.json")
        model = _load_export(path, options) if by_timm else _load_transformers(path.resolve(), options, classes)
    elif text and str(name).startswith(huggingface.PREFIX):
        model = _load_transformers(str(name).removeprefix(huggingface.PREFIX), options, classes)
    elif text and (":" in str(name)[2:] or path.name == name):
        model = create(str(name), **options)
    else:
        raise _no_run(path)
    if classes is not None:
        name_classes(model, classes)
    if multi_label is not None:
        set_multi_label(model, multi_label)
    return model.to(device or own_device()).eval()


def _load_transformers(name: str | Path, options: dict[str, Any], classes: Sequence[str] | None = None) -> nn.Module:
    if classes is not None and "num_labels" not in options and huggingface.reads_texts(name, **options):
        return load_zero_shot(name, classes, **options)
    model, missing = huggingface.load(name, **options)
    if any(key.rpartition(".")[0] == path for path, m in model.named_modules() if m in heads(model) for key in missing):
        mark_random_head(model)
    return model


def _load_export(folder: Path, options: dict[str, Any]) -> nn.Module:
    """A run trained from it is rebuilt from the architecture, so that it outlives this folder."""
    config = read_json(folder / "config.json")
    model: Any = create(f"local-dir:{folder}", **options)
    built_with = config.get("model_args", {}) | model.subreg_recipe["options"]
    model.subreg_recipe = {"name": config["architecture"], "pretrained": False, "options": built_with}
    set_multi_label(model, config.get("multi_label", False))
    return model


def probe(model: nn.Module) -> Tensor:
    """The outputs for a fixed pattern. They expose a rebuilt model that has the right shapes but other layers."""
    preprocessing = preprocessing_of(model)
    pattern = torch.empty(1, len(preprocessing.mean), *preprocessing.size)
    pattern = (0.37 * torch.arange(pattern.numel(), dtype=torch.float64)).sin().view_as(pattern)
    with inference(model, "float32") as net:
        return scores_in(net.model(pattern.to(net.device, net.dtype)), 1)[0, :16].cpu()


def gives(model: nn.Module, expected: Tensor) -> bool:
    return bool((probe(model) - expected).norm() <= 0.01 * expected.norm() + 1e-4)


def model_digest(model: nn.Module) -> str:
    """Changes with the model's weights, layers, classes, kind of labels or preprocessing."""
    weights = hashlib.sha256()
    for name, tensor in model.state_dict().items():
        weights.update(f"{name}{tensor.dtype}".encode())
        weights.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    preprocessing = preprocessing_of(model).settings() if knows_preprocessing(model) else None
    pooling = str(getattr(model, "global_pool", ""))
    kind = ["multi-label"] if is_multi_label(model) else []
    return digest(weights.hexdigest(), repr(model), pooling, preprocessing, class_ids(model), *kind)


def _save_weights(model: Any, folder: Path) -> dict[str, Any]:
    """Returns how to build the model again. Frozen weights that are still the public checkpoint's are left out."""
    if huggingface.is_transformers(model):  # its own files, which its later releases will know how to read
        huggingface.save(model, folder)
        return {"name": huggingface.PREFIX, "pretrained": False, "options": {}, "needs_checkpoint": False}
    built, state = recipe(model), {name: tensor.cpu().contiguous() for name, tensor in model.state_dict().items()}
    frozen = [name for name, parameter in model.named_parameters() if not parameter.requires_grad]
    shared = []
    if frozen and built["pretrained"]:
        with own_random_state():
            public = create(built["name"], **built["options"]).state_dict()
        shared = [name for name in frozen if name in public and torch.equal(public[name], state[name])]
    with atomic(folder / WEIGHTS) as scratch:
        save_file({name: tensor for name, tensor in state.items() if name not in shared}, scratch)
    return {**built, "needs_checkpoint": bool(shared)}


def save_model(model: nn.Module, folder: Path, record: dict[str, Any]) -> None:
    prompts, deep = prompt_layout(model)
    description = {
        **_save_weights(model, folder),
        "classes": class_ids(model),
        "outputs": head_width(model),
        "preprocessing": preprocessing_of(model).settings(),
        "mlp_head": has_mlp_head(model),
        "prompts": prompts,
        "deep_prompts": deep,
        "probe": probe(model).tolist(),
    }
    write_json(folder / RECORD, {"format": FORMAT, "model": description, **record})  # last: it marks the run finished


def _no_run(folder: Path) -> FileNotFoundError:
    if not folder.is_dir():
        return FileNotFoundError(f"There is no run folder at {folder}.")
    return FileNotFoundError(f"{folder} has no {RECORD}: it is not a run, or its training has not finished.")


def read_record(folder: Path) -> dict[str, Any]:
    if not (folder / RECORD).exists():
        raise _no_run(folder)
    record = read_json(folder / RECORD)
    if record.get("format") != FORMAT:
        raise ValueError(f"{folder} has run format {record.get('format')}, and this subreg reads {FORMAT}. Upgrade it.")
    return record


def load_weights(model: Any, folder: Path) -> None:
    """Load a finished run into a model of its architecture, and check that it computes what was saved."""
    saved = read_record(folder)["model"]
    try:
        own = saved["name"] != huggingface.PREFIX
        state = load_file(folder / WEIGHTS) if own else huggingface.load(folder)[0].state_dict()
        model.load_state_dict(state, strict=not saved["needs_checkpoint"])
    except SafetensorError as error:
        raise ValueError(f"{folder / WEIGHTS} is damaged: {error}") from None
    except RuntimeError:
        fits = False
    else:
        fits = gives(model, torch.tensor(saved["probe"]))
    if not fits:
        raise ValueError(
            f"{saved['name']} with {saved['options']} is not the model saved in {folder}. "
            "Pass sr.load_model the timm keywords it was built with."
        )
    model.subreg_run = folder


def _rebuild(saved: dict[str, Any], options: dict[str, Any]) -> nn.Module:
    model: Any = create(saved["name"], saved["needs_checkpoint"], **saved["options"] | options)
    model.reset_classifier(saved.get("outputs") or len(saved["classes"]))
    if saved["mlp_head"]:
        add_mlp_head(model)
    if saved["prompts"]:
        add_prompts(model, saved["prompts"], deep=saved["deep_prompts"])
    model.subreg_recipe["pretrained"] = saved["pretrained"]
    return model


def _load_run(folder: Path, options: dict[str, Any]) -> nn.Module:
    saved = read_record(folder)["model"]
    with own_random_state():
        model = _load_transformers(folder, options) if saved["name"] == huggingface.PREFIX else _rebuild(saved, options)
    update_cfg(model, **Preprocessing(**saved["preprocessing"]).as_cfg())
    name_classes(model, saved["classes"])
    load_weights(model, folder.resolve())
    return model
