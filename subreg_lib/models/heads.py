"""What a head's outputs mean, and fitting a model to new classes and a tuning mode."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from timm.data import ImageNetInfo
from timm.layers import Mlp
from torch import nn

from subreg_lib.models import huggingface, vit
from subreg_lib.models.outputs import is_multi_label
from subreg_lib.models.preprocessing import update_cfg
from subreg_lib.models.prompts import Prompts, add_prompts, prompt_layout


@cache
def _imagenet() -> dict[str, str]:
    """The 1,000 synsets in the order of the outputs, each with its common name."""
    info = ImageNetInfo()
    return {synset: info.label_name_to_description(synset).split(",")[0] for synset in info.label_names()}


def heads(model: Any) -> list[nn.Module]:
    if huggingface.is_transformers(model):
        return heads(model.timm_model) if hasattr(model, "timm_model") else huggingface.heads(model)
    found = model.get_classifier()
    return list(found) if isinstance(found, tuple) else [found]  # a distilled DeiT has two


def head_width(model: Any) -> int | None:
    """A timm or transformers model's outputs, from the head itself: `num_classes` is stale once that is replaced."""
    if not type(model).__module__.startswith(("timm.models.", "transformers.models.")):
        return None
    try:
        layers = list(heads(model)[0].modules())
    except AttributeError, IndexError:  # some of timm's models cannot find a head that was changed or removed
        return 0 if isinstance(getattr(model, "head", None), nn.Identity) else None
    if not (weighted := [layer for layer in layers if list(layer.parameters(recurse=False))]):
        return 0
    return len(weighted[-1].weight) if isinstance(weighted[-1], nn.Linear | nn.Conv2d) else None


def _outputs(model: Any) -> int | None:
    if (width := head_width(model)) is not None:
        return width
    return model.config.num_labels if huggingface.is_transformers(model) else getattr(model, "num_classes", None)


def class_count(model: nn.Module) -> int | None:
    """One logit tells two classes apart."""
    return 2 if (outputs := _outputs(model)) == 1 else outputs


def mark_random_head(model: Any) -> None:
    """Remember a head that the checkpoint did not have, so that it is not explained before it is trained."""
    model.subreg_random_head = next(heads(model)[0].parameters()).detach().flatten()[:64].clone()


def _has_random_head(model: Any) -> bool:
    if getattr(model, "subreg_random_head", None) is None:
        return False
    weights = next(heads(model)[0].parameters(), torch.zeros(0)).flatten()[:64]
    return weights.equal(model.subreg_random_head.to(weights))


def check_head(model: nn.Module) -> None:
    if _has_random_head(model):
        raise ValueError("This model's head is random: its checkpoint has none of that size. Train it with sr.train.")


def _given_names(model: Any) -> list[str] | None:
    """The names that the model was trained or loaded with."""
    hub = huggingface.is_transformers(model)
    names = huggingface.label_names(model) if hub else getattr(model, "pretrained_cfg", {}).get("label_names")
    return list(names) if names and class_count(model) in (len(names), None) else None


def class_ids(model: Any) -> list[str] | None:
    """The class behind each output, where known: the names it was trained on, or ImageNet's synsets."""
    names, cfg = _given_names(model), getattr(model, "pretrained_cfg", {})
    if not names and type(model) is nn.Sequential and len(model):
        last = [layer for layer in model if not isinstance(layer, nn.Softmax | nn.LogSoftmax | nn.Sigmoid)][-1]
        return class_ids(last)
    # transformers calls ImageNet's first class "tench, Tinca tinca".
    imagenet = names[0].startswith("tench, ") if names else "in1k" in (cfg.get("tag") or "")
    return list(_imagenet()) if imagenet and _outputs(model) == 1000 else names


def name_classes(model: nn.Module, classes: Sequence[str]) -> None:
    if isinstance(classes, str) or not len(classes) == len(set(classes)) == (class_count(model) or len(classes)):
        raise ValueError(f"classes must be a list of {class_count(model)} different names, one for each class.")
    outputs = _outputs(model) or len(classes)
    if huggingface.is_transformers(model):
        huggingface.name_labels(model, list(map(str, classes)), outputs)
    else:
        update_cfg(model, label_names=list(map(str, classes)), num_classes=outputs)


def readable(class_id: str) -> str:
    return _imagenet().get(class_id, class_id)


def is_general(model: nn.Module) -> bool:
    """Whether it has ImageNet's head or none, and so has not been fine-tuned on classes of its own."""
    return _outputs(model) == 0 or _has_random_head(model) or class_ids(model) == list(_imagenet())


def class_names(model: nn.Module, targets: Sequence[int]) -> list[str]:
    """Readable names for these outputs."""
    ids = class_ids(model)
    if ids is None:
        return [f"class {target}" for target in targets]
    return [readable(ids[target]) for target in targets]


def output_indices(model: nn.Module, classes: Sequence[str], outputs: int) -> list[int]:
    """The head's output for each of a data set's classes: by name, or else by position."""
    check_head(model)
    known = {name: index for index, name in enumerate(class_ids(model) or ())}
    missing = [name for name in classes if name not in known]
    if not missing:
        return [known[name] for name in classes]
    # Position will not do if the model, or one that it wraps, has other names for as many outputs.
    named = (names for module in model.modules() if (names := _given_names(module)) and len(names) == outputs)
    if outputs == len(classes) and all(names == list(classes) for names in named):
        return list(range(outputs))
    raise ValueError(
        f"The model's {outputs} outputs do not cover the data's {len(classes)} classes (none is {missing[0]!r}). "
        "Name its outputs with load_model(..., classes=), train it on this data, or load the data with labels=False."
    )


def has_mlp_head(model: nn.Module) -> bool:
    return any(isinstance(head, Mlp) for head in heads(model))


def _replace_heads(model: nn.Module, make: Callable[[nn.Linear], nn.Module], purpose: str) -> None:
    for head in heads(model):
        if not isinstance(head, nn.Linear):
            raise ValueError(f"{purpose} replaces a linear head, and this one is a {type(head).__name__}.")
        new = make(head).to(head.weight)
        for name in [name for name, module in model.named_modules(remove_duplicate=False) if module is head]:
            model.set_submodule(name, new)


def add_mlp_head(model: nn.Module) -> None:
    if huggingface.is_transformers(model):
        raise ValueError("tuning='mlp' needs a timm model.")
    _replace_heads(model, lambda head: Mlp(head.in_features, head.in_features, head.out_features), "tuning='mlp'")


def _fit_head(model: Any, classes: Sequence[str]) -> None:
    """Keep a head that has these classes. A new one starts from the old one's rows if that knew them all by name."""
    named, old = _given_names(model) and class_ids(model), heads(model)
    if (named != list(classes)) if named else class_count(model) != len(classes):
        if huggingface.is_transformers(model):
            _replace_heads(model, lambda head: nn.Linear(head.in_features, len(classes)), "Training")
        else:
            like = next(model.parameters())
            model.reset_classifier(len(classes))
            model.to(like)
        width = len(getattr(old[0], "weight", ()))
        if named and set(classes) <= set(named) and width in (1, len(named)):
            rows = [named.index(name) for name in classes]
            for new, head in zip(heads(model), old, strict=True):
                state = {name: torch.cat([-x, x]) / 2 if width == 1 else x for name, x in head.state_dict().items()}
                new.load_state_dict({name: state[name][rows] for name in new.state_dict()})
    vars(model).pop("subreg_random_head", None)
    model.num_classes = head_width(model) or len(classes)
    name_classes(model, classes)


def adapt(model: Any, classes: Sequence[str], tuning: str, prompts: int) -> None:
    """Give the model, in place, a head for these classes and the mode's parts; freeze what the mode does not train."""
    if not hasattr(model, "reset_classifier") and not (huggingface.is_transformers(model) and heads(model)):
        raise ValueError(
            f"sr.train needs a timm or transformers classifier, not a {type(model).__name__}. "
            "The losses work in your own loop."
        )
    if is_multi_label(model) and _outputs(model) != 1:
        raise ValueError(
            "sr.train teaches one label for each picture, and this model's labels are independent. Use the losses in "
            "your own loop, or call sr.set_multi_label(model, False) to train it as a single-label model."
        )
    _fit_head(model, classes)
    if tuning == "mlp" and not has_mlp_head(model):
        add_mlp_head(model)
    if tuning in ("shallow", "deep"):
        vit.require_vit(model, "Prompt tuning")
        count, deep = prompt_layout(model)
        if not count:
            add_prompts(model, prompts, deep=tuning == "deep")
        elif (count, deep) != (prompts, tuning == "deep"):
            have = f"{count} {'deep' if deep else 'shallow'}"
            raise ValueError(f"The model already has {have} prompts, so it cannot tune {prompts} {tuning} ones.")

    model.requires_grad_(tuning == "full")
    prompt_layers = [m for m in model.modules() if isinstance(m, Prompts) and tuning in ("shallow", "deep")]
    for module in heads(model) + prompt_layers:
        module.requires_grad_(True)
