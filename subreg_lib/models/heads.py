"""What a head's outputs mean, and fitting a model to new classes and a tuning mode."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from timm.data import ImageNetInfo
from timm.layers import Mlp
from torch import nn

from subreg_lib.models import vit
from subreg_lib.models.preprocessing import update_cfg
from subreg_lib.models.prompts import Prompts, add_prompts, prompt_layout


@cache
def _imagenet() -> dict[str, str]:
    """The 1,000 synsets in the order of the outputs, each with its common name."""
    info = ImageNetInfo()
    return {synset: info.label_name_to_description(synset).split(",")[0] for synset in info.label_names()}


def class_ids(model: nn.Module) -> list[str] | None:
    """The class behind each output, where known: the names it was trained on, or ImageNet's synsets."""
    cfg, outputs = getattr(model, "pretrained_cfg", {}), getattr(model, "num_classes", None)
    if len(cfg.get("label_names") or ()) == outputs:
        return list(cfg["label_names"])
    return list(_imagenet()) if outputs == 1000 and "in1k" in (cfg.get("tag") or "") else None


def class_names(model: nn.Module, targets: Sequence[int]) -> list[str]:
    """Readable names for these outputs."""
    ids = class_ids(model)
    if ids is None:
        return [f"class {target}" for target in targets]
    return [_imagenet().get(ids[target], ids[target]) for target in targets]


def output_indices(model: nn.Module, classes: Sequence[str], outputs: int) -> list[int]:
    """The head's output for each of a data set's classes: by name, or else by position."""
    known = {name: index for index, name in enumerate(class_ids(model) or ())}
    missing = [name for name in classes if name not in known]
    if not missing:
        return [known[name] for name in classes]
    if outputs == len(classes) and not getattr(model, "pretrained_cfg", {}).get("label_names"):
        return list(range(outputs))
    raise ValueError(
        f"The model's {outputs} outputs do not cover the data's {len(classes)} classes (none is {missing[0]!r}). "
        "Train it on this data first, with sr.train(model, data, 'baseline')."
    )


def heads(model: Any) -> list[nn.Module]:
    found = model.get_classifier()
    return list(found) if isinstance(found, tuple) else [found]  # a distilled DeiT has two


def has_mlp_head(model: nn.Module) -> bool:
    return isinstance(heads(model)[0], Mlp)


def add_mlp_head(model: nn.Module) -> None:
    linear = heads(model)
    for name, head in list(model.named_modules()):
        if any(head is other for other in linear):
            if not isinstance(head, nn.Linear):
                raise ValueError(f"tuning='mlp' replaces a linear head, and this one is a {type(head).__name__}.")
            model.set_submodule(name, Mlp(head.in_features, head.in_features, head.out_features).to(head.weight))


def adapt(model: Any, classes: Sequence[str], tuning: str, prompts: int) -> None:
    """Give the model, in place, a head for these classes and the mode's parts; freeze what the mode does not train."""
    if not hasattr(model, "reset_classifier"):
        raise ValueError(
            f"sr.train needs a timm model, not a {type(model).__name__}. The losses work in your own loop."
        )
    named = model.pretrained_cfg.get("label_names") and class_ids(model)
    if (named != list(classes)) if named else model.num_classes != len(classes):
        like = next(model.parameters())
        model.reset_classifier(len(classes))
        model.to(like)
    update_cfg(model, label_names=list(classes), num_classes=len(classes))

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
