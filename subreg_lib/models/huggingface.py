"""Image classifiers from Hugging Face transformers, which is imported only when one is used."""

import importlib
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
lazy import transformers

PREFIX = "transformers:"
_HEADS = ("classifier", "cls_classifier", "distillation_classifier", "classifier_distill", "head", "dist_head")


def is_transformers(model: nn.Module) -> bool:
    return any(cls.__name__ == "PreTrainedModel" for cls in type(model).__mro__)


def _library() -> Any:
    try:
        return importlib.import_module("transformers")
    except ImportError:
        raise ImportError("This model needs Hugging Face transformers: pip install transformers") from None


def load(name: str | Path, **options: Any) -> tuple[Any, list[str]]:
    """The model, and the names of the weights that its checkpoint did not have."""
    auto = _library().AutoModelForImageClassification
    model, report = auto.from_pretrained(name, trust_remote_code=False, output_loading_info=True, **options)
    return model, [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]


def reads_texts(name: str | Path, **options: Any) -> bool:
    """Whether the checkpoint is a CLIP or SigLIP with both its towers."""
    config = _library().AutoConfig.from_pretrained(name, trust_remote_code=False, **options)
    return config.architectures in (["CLIPModel"], ["SiglipModel"])


def load_with_texts(name: str | Path, texts: list[str], **options: Any) -> tuple[Any, Tensor]:
    """Such a model, and the texts' token ids."""
    model = transformers.AutoModel.from_pretrained(name, trust_remote_code=False, **options)
    where = {key: options[key] for key in options.keys() & {"revision", "cache_dir", "token", "local_files_only"}}
    tokenizer = transformers.TokenizersBackend.from_pretrained(name, **where)  # SigLIP's own class needs sentencepiece
    length, tokens = model.config.text_config.max_position_embeddings, tokenizer(texts)
    for text in (text for text, own in zip(texts, tokens.input_ids, strict=True) if len(own) > length):
        raise ValueError(f"This model reads at most {length} tokens, and {text!r} is longer.")
    # SigLIP was trained on texts padded to the full length. CLIP reads nothing after a text's end.
    padding = "max_length" if model.config.model_type == "siglip" else "longest"
    ids = tokenizer.pad(tokens, padding=padding, max_length=length).input_ids
    return model, torch.tensor(ids, device=model.device)


def save(model: Any, folder: Path) -> None:
    model.save_pretrained(folder)
    for weights in folder.glob("*.safetensors"):  # which are written for their owner alone, whatever the umask
        shutil.copymode(folder / "config.json", weights)


def processor(name: str) -> Any:
    """The image processor published with a model, if there is one."""
    try:
        return transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False) if name else None
    except OSError, ValueError:
        return None


def label_names(model: Any) -> list[str] | None:
    names = [model.config.id2label[index] for index in range(model.config.num_labels)]
    if not names or names[0] == "LABEL_0":
        return None
    return [getattr(model.config, "negative_label", f"not {names[0]}"), *names] if len(names) == 1 else names


def name_labels(model: Any, classes: Sequence[str], outputs: int) -> None:
    if outputs == 1:  # transformers names the one logit
        model.config.negative_label, *classes = classes
    model.config.id2label = dict(enumerate(classes))
    model.config.label2id = {name: index for index, name in enumerate(classes)}
    model.num_labels = len(classes)


def heads(model: Any) -> list[nn.Module]:
    """The last linear layer of each head."""
    found = (getattr(model, name) for name in _HEADS if hasattr(model, name))
    return [next((m for m in reversed([*head.modules()]) if isinstance(m, nn.Linear)), head) for head in found]


def processor_for(
    size: tuple[int, int],
    mean: Sequence[float],
    std: Sequence[float],
    crop_pct: float,
    crop_mode: str,
    interpolation: str,
    **_: Any,
) -> Any:
    """An image processor that does what a `Preprocessing` with these fields does."""
    height, width = (int(side / crop_pct) for side in size)
    return transformers.BitImageProcessor(
        size={"shortest_edge": height} if crop_mode == "center" else {"height": height, "width": width},
        crop_size={"height": size[0], "width": size[1]},
        resample=Image.Resampling[interpolation.upper()],
        image_mean=list(mean),
        image_std=list(std),
        do_convert_rgb=len(mean) == 3,
    )
