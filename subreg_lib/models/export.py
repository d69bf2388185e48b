"""`sr.export`: a model as a folder that plain timm, or transformers, loads without subreg."""

import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from safetensors.torch import save_file
from torch import nn

from subreg_lib.models import huggingface
from subreg_lib.models.building import recipe
from subreg_lib.models.heads import class_ids, has_mlp_head, head_width
from subreg_lib.models.loading import WEIGHTS, gives, load_model, probe
from subreg_lib.models.outputs import is_multi_label
from subreg_lib.models.preprocessing import preprocessing_of
from subreg_lib.models.prompts import prompt_layout
from subreg_lib.models.runtime import own_random_state, unwrap
from subreg_lib.storage import write_json


def _write_timm(model: Any, folder: Path) -> None:
    built, steps = recipe(model), preprocessing_of(model)
    architecture = model.pretrained_cfg["architecture"]
    cfg = {name: model.pretrained_cfg.get(name) for name in ("first_conv", "classifier", "fixed_input_size", "license")}
    cfg |= {name: value for name, value in steps.as_cfg().items() if name != "round_down"}
    # A CNN's size is only its preprocessing's.
    dropped = {"num_classes", *(() if cfg["fixed_input_size"] else ("img_size",))}
    config = {
        "architecture": architecture,
        "num_classes": head_width(model) or model.num_classes,
        "pretrained_cfg": cfg,
    }
    config["multi_label"] = is_multi_label(model)
    config["model_args"] = {name: value for name, value in built["options"].items() if name not in dropped}
    write_json(folder / "config.json", config | ({"label_names": names} if (names := class_ids(model)) else {}))
    save_file({name: tensor.cpu().contiguous() for name, tensor in model.state_dict().items()}, folder / WEIGHTS)
    shutil.copymode(folder / "config.json", folder / WEIGHTS)  # safetensors writes for the owner alone


def _write_transformers(model: Any, folder: Path) -> None:
    steps = preprocessing_of(model)
    huggingface.save(model, folder)
    huggingface.processor_for(**vars(steps)).save_pretrained(folder)


def export(model: nn.Module, folder: str | os.PathLike[str]) -> Path:
    """Write weights, class names and preprocessing to a new folder, for `timm.create_model(f"local-dir:{folder}")`.

    A transformers model is written for `from_pretrained`. The copy is loaded and checked before it takes its place.
    """
    model, folder = unwrap(model), Path(folder).expanduser()
    timm_model = hasattr(model, "reset_classifier")
    if not timm_model and not huggingface.is_transformers(model):
        raise ValueError(f"sr.export needs a timm or transformers model, not a {type(model).__name__}.")
    if prompt_layout(model)[0] or has_mlp_head(model):
        raise ValueError("timm has no place for prompts or an MLP head. Keep the run's folder: sr.load_model reads it.")
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} is there already, and is not overwritten. Export to a new folder.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder.parent, prefix=".") as scratch, own_random_state():
        (draft := Path(scratch) / "model").mkdir()
        (_write_timm if timm_model else _write_transformers)(model, draft)
        try:
            same = gives(load_model(draft, device="cpu"), probe(model))
        except RuntimeError, ValueError:
            same = False
        if not same:
            raise ValueError(
                "The exported model would not compute what this one does. Build it with sr.load_model and the "
                "keywords that its architecture needs."
            )
        draft.replace(folder)
    return folder
