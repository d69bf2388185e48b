"""What a head's outputs mean, and fitting a model to new classes and a tuning mode."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from timm.data import ImageNetInfo
from timm.layers import Mlp
from torch import nn

from subreg_lib.models import huggingface, vit
from subreg_lib.models.preprocessing import update_cfg
from subreg_lib.models.prompts import Prompts, add_prompts, prompt_layout


@cache
def _imagenet() -> dict[str, str]:
    """The 1,000 synsets in the order of the outputs, each with its common name."""
    info = ImageNetInfo()
    return {synset: info.label_name_to_description(synset).split(",")[0] for synset in info.label_names()}


def _outputs(model: Any) -> int | None:
    return model.config.num_labels if huggingface.is_transformers(model) else getattr(model, "num_classes", None)


def _given_names(model: nn.Module) -> list[str] | None:
    """The names that the model was trained or loaded with."""
    if huggingface.is_transformers(model):
        return huggingface.label_names(model)
    names = getattr(model, "pretrained_cfg", {}).get("label_names") or ()
    return list(names) if len(names) == _outputs(model) else None


def class_ids(model: nn.Module) -> list[str] | None:
    """The class behind each output, where known: the names it was trained on, or ImageNet's synsets."""
    names, cfg = _given_names(model), getattr(model, "pretrained_cfg", {})
    # transformers calls ImageNet's first class "tench, Tinca tinca".
    imagenet = names[0].startswith("tench, ") if names else "in1k" in (cfg.get("tag") or "")
    return list(_imagenet()) if imagenet and _outputs(model) == 1000 else names


def name_classes(model: nn.Module, classes: Sequence[str]) -> None:
    if isinstance(classes, str) or not len(classes) == len(set(classes)) == (_outputs(model) or len(classes)):
        raise ValueError(f"classes must be a list of {_outputs(model)} different names, one for each output.")
    if huggingface.is_transformers(model):
        huggingface.name_labels(model, list(map(str, classes)))
    else:
        update_cfg(model, label_names=list(map(str, classes)), num_classes=len(classes))


def readable(class_id: str) -> str:
    return _imagenet().get(class_id, class_id)


def is_general(model: nn.Module) -> bool:
    """Whether it has ImageNet's head or none, and so has not been fine-tuned on classes of its own."""
    return _outputs(model) == 0 or class_ids(model) == list(_imagenet())


def class_names(model: nn.Module, targets: Sequence[int]) -> list[str]:
    """Readable names for these outputs."""
    ids = class_ids(model)
    if ids is None:
        return [f"class {target}" for target in targets]
    return [readable(ids[target]) for target in targets]


def output_indices(model: nn.Module, classes: Sequence[str], outputs: int) -> list[int]:
    """The head's output for each of a data set's classes: by name, or else by position."""
    known = {name: index for index, name in enumerate(class_ids(model) or ())}
    missing = [name for name in classes if name not in known]
    if not missing:
        return [known[name] for name in classes]
    if outputs == len(classes) and not _given_names(model):
        return list(range(outputs))
    raise ValueError(
        f"The model's {outputs} outputs do not cover the data's {len(classes)} classes (none is {missing[0]!r}). "
        "Name its outputs with load_model(..., classes=), train it on this data, or load the data with labels=False."
    )


def heads(model: Any) -> list[nn.Module]:
    if huggingface.is_transformers(model):
        return huggingface.heads(model)
    found = model.get_classifier()
    return list(found) if isinstance(found, tuple) else [found]  # a distilled DeiT has two


def has_mlp_head(model: nn.Module) -> bool:
    return isinstance(heads(model)[0], Mlp)


def _replace_heads(model: nn.Module, make: Callable[[nn.Linear], nn.Module], purpose: str) -> None:
    linear = heads(model)
    for name, head in list(model.named_modules()):
        if any(head is other for other in linear):
            if not isinstance(head, nn.Linear):
                raise ValueError(f"{purpose} replaces a linear head, and this one is a {type(head).__name__}.")
            model.set_submodule(name, make(head).to(head.weight))


def add_mlp_head(model: nn.Module) -> None:
    if huggingface.is_transformers(model):
        raise ValueError("tuning='mlp' needs a timm model.")
    _replace_heads(model, lambda head: Mlp(head.in_features, head.in_features, head.out_features), "tuning='mlp'")


def _fit_head(model: Any, classes: Sequence[str]) -> None:
    """Keep a head that has these classes. A new one starts from the old one's rows if that knew them all by name."""
    named, old = _given_names(model) and class_ids(model), heads(model)
    if (named != list(classes)) if named else _outputs(model) != len(classes):
        if huggingface.is_transformers(model):
            _replace_heads(model, lambda head: nn.Linear(head.in_features, len(classes)), "Training")
            huggingface.name_labels(model, classes)
        else:
            like = next(model.parameters())
            model.reset_classifier(len(classes))
            model.to(like)
        if named and set(classes) <= set(named) and len(getattr(old[0], "weight", ())) == len(named):
            rows = [named.index(name) for name in classes]
            for new, head in zip(heads(model), old, strict=True):
                new.load_state_dict({name: head.state_dict()[name][rows] for name in new.state_dict()})
    name_classes(model, classes)


def adapt(model: Any, classes: Sequence[str], tuning: str, prompts: int) -> None:
    """Give the model, in place, a head for these classes and the mode's parts; freeze what the mode does not train."""
    if not hasattr(model, "reset_classifier") and not huggingface.is_transformers(model):
        raise ValueError(
            f"sr.train needs a timm or transformers model, not a {type(model).__name__}. "
            "The losses work in your own loop."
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
