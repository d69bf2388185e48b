"""What notebook 12 starts from: the user's models and pictures, and checks that they fit each other."""

from collections.abc import Callable
from typing import Any

import pandas as pd
from pydantic import validate_call
from torch import nn
lazy from scipy.optimize import linear_sum_assignment

import subreg_lib as sr
from subreg_lib import cost
from subreg_lib.data.text import read_text
from subreg_lib.models.heads import class_ids, class_names, is_general, readable
from subreg_lib.study.verdict import FEW, quoted


@validate_call  # papermill passes `false` and numbers as text
def load_pictures(*, images: Any, boxes: Any, labels: bool) -> sr.Dataset:
    data = sr.load_dataset(str(images), boxes=boxes, labels=labels)
    if not len(data.test):
        raise ValueError(f"There are no test images to audit in {data}: each class needs two or more pictures.")
    data.test.check_readable()
    return data


@validate_call
def load_subject(
    data: Any,
    settings: dict[str, Any],
    note: Callable[[str], None],
    *,
    model: Any,
    architecture: str | None = None,
    img_size: int | None = None,
    classes: list[Any] | str | None = None,
) -> nn.Module:
    """A model with ImageNet's head, or none, first learns the data's classes if it lacks them. `note` takes caveats."""
    if isinstance(classes, str):
        classes = [line.strip() for line in read_text(classes).splitlines() if line.strip()]
    config = sr.Config.from_profile("cub20", "baseline", **settings)
    options = settings.get("model_options", {}) | ({"img_size": img_size} if img_size else {})
    network = sr.load_model(model or config.model, architecture=architecture, classes=classes, **options)
    if is_general(network) and not set(data.classes) <= set(class_ids(network) or ()) and len(data.classes) > 1:
        note(f"{model or config.model} did not know your classes, so it was fine-tuned on them first.")
        cost.announce_training(network, data, "baseline", config)
        network = sr.train(network, data, "baseline", config)
    elif model and _is_unsplit(data):
        note("Your data has no test split, so the model may have been trained on these pictures, which flatters it.")
    return network


def in_own_classes(model: nn.Module, data: sr.Dataset) -> sr.Dataset:
    """Numbered as the model's outputs, so that training keeps them all even if the data has only some."""
    known = class_ids(model)
    return data.keep_classes(known if known and set(data.classes) <= set(known) else data.classes)


def with_names(rows: pd.DataFrame, model: nn.Module, images: sr.ImageSet) -> pd.DataFrame:
    """Rows of `sr.evaluate` with the true `class` and the model's `guess` in words."""
    truth = {record.name: readable(images.classes[record.label]) for record in images.records if record.label >= 0}
    by_position = [] if class_ids(model) else images.classes
    guesses = [readable(by_position[i]) for i in rows.predicted] if by_position else class_names(model, rows.predicted)
    classes = [truth.get(image, f"predicted {guess}") for image, guess in zip(rows.image, guesses, strict=True)]
    return rows.assign(**{"class": classes, "guess": guesses})


def check_class_order(predictions: pd.DataFrame) -> None:
    """Stop if whole classes are taken for one another, since every later figure would be about the wrong class."""
    rows = predictions.dropna(subset="correct")
    counts = pd.crosstab(rows["class"], rows.guess)
    pairs = [(counts.index[i], counts.columns[j]) for i, j in zip(*linear_sum_assignment(-counts), strict=True)]
    swaps = {truth: guess for truth, guess in pairs if truth != guess}
    moved = rows[rows["class"].isin(swaps)]
    enough = len(swaps) > 1 and len(moved) >= max(FEW, 3 * len(swaps))
    if enough and moved.correct.mean() < 0.1 and (moved["class"].map(swaps) == moved.guess).mean() > 0.7:
        raise ValueError(
            f"The model's classes seem to be in another order: it takes {quoted(list(swaps))} for "
            f"{quoted(list(swaps.values()))}, in turn. Give classes, the names in the order of its outputs."
        )


def _is_unsplit(data: sr.Dataset) -> bool:
    """Whether the test pictures are just the tenth that subreg carves from data with no split."""
    labelled = [r for split in (data.train, data.val, data.test) for r in split.records if r.label >= 0]
    carved = sr.ImageSet(data.test.root, labelled, data.classes).carve()[1]
    return bool(labelled) and set(carved.records) == {record for record in data.test.records if record.label >= 0}
