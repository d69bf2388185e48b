"""The shortcut benchmark: plant cues on some classes, train a model, look for the shortcuts, and try each repair."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from itertools import product
from typing import Any, NamedTuple

import pandas as pd
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.transforms import v2

import subreg_lib as sr
from subreg_lib.data.cues import KINDS, plant
from subreg_lib.losses.base import Regulariser, Seeds, Terms
from subreg_lib.models.runtime import Classifier
from subreg_lib.shapes import Images, Labels
from subreg_lib.study.results import Results
from subreg_lib.study.summaries import short_name

MARKED = 200  # test pictures that are given each cue
LEARNT, PARTLY = 0.5, 0.15  # a cue counts as learnt, or as partly learnt, if it fools the model this often
PROFILES = ("cub20_shortcuts", "imagenette_shortcuts")


class Cue(NamedTuple):
    """The arguments of `plant`."""

    kind: str
    name: str
    share: float
    style: int


def cues_for(classes: Sequence[str], share: float, tuning: bool = False) -> list[Cue]:
    """A class for each kind. Those for tuning have other classes, colours, words and corners than the rest."""
    half, style = (classes[::2], 0) if tuning else (classes[1::2], 2)
    turn = round(10 * share)  # so that another share puts a kind on another class
    chosen = [*half[turn % len(half) :], *half[: turn % len(half)]]
    pairs = zip(KINDS, chosen, strict=False)
    return [Cue(kind, name, share, style + (n + turn) % 2) for n, (kind, name) in enumerate(pairs)]


def with_cues(data: sr.Dataset, cues: Sequence[Cue]) -> sr.Dataset:
    return reduce(lambda so_far, cue: plant(so_far, *cue), cues, data)


def without_test_pictures(data: sr.Dataset) -> sr.Dataset:
    """For tuning: a quarter of each class's training pictures stands in for its test pictures."""
    held = [record for group in data.train.by_class() for record in group[::4]]
    rest = [record for record in data.train.records if record not in held]
    return replace(data, train=replace(data.train, records=rest), test=replace(data.train, records=held))


class Augmentation(Regulariser):
    """Cross-entropy after torchvision's CutMix or RandomErasing, with their defaults."""

    replaces_cross_entropy = True

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name  # type: ignore[misc]

    def terms(self, model: nn.Module, images: Images, labels: Labels, seeds: Seeds = None) -> Terms:
        net = Classifier(model)
        if self.name == "cutmix":
            images, labels = v2.CutMix(num_classes=net.outputs(images))(images, labels)
        else:
            images = torch.stack(list(map(v2.RandomErasing(), images)))
        return {self.name: F.cross_entropy(net(images), labels)}


def reliance(model: nn.Module, clean: sr.ImageSet, cues: Sequence[Cue], config: sr.Config) -> pd.DataFrame:
    """A row for each cue. `fooled`: the share of other classes' pictures that are taken for its class once they carry
    it. `recall`: the accuracy on its class's unmarked pictures. `others`: that on the classes with no cue."""
    plain, rows = sr.evaluate(model, clean, metrics=(), config=config), []
    labels = [clean.classes.index(cue.name) for cue in cues]
    for cue, label in zip(cues, labels, strict=True):
        marked = plant(clean.spread(MARKED), cue.kind, None, style=cue.style)
        others = sr.evaluate(model, marked, metrics=(), config=config).query(f"label != {label}")
        row: dict[str, Any] = {"fooled": (others.predicted == label).mean()}
        rows.append(cue._asdict() | row | {"recall": plain.correct[plain.label == label].mean()})
    return pd.DataFrame(rows).assign(others=plain.correct[~plain.label.isin(labels)].mean())


def stored(evaluation: str, results_of: Callable[[str], Results] = Results.of) -> pd.DataFrame:
    """Notebook 16's rows on photographs: your own where you have any, and otherwise the published ones."""
    frames = []
    for profile in PROFILES:
        with suppress(FileNotFoundError):
            results = results_of(profile)
            for model, run in product(results.models(), ("planted_000", "planted_070", "planted_100")):
                place = {"data": profile.removesuffix("_shortcuts"), "model": short_name(model)}
                frames += [rows.assign(**place)] if len(rows := results.rows(model, run, evaluation)) else []
    return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame()


def alarms(found: pd.DataFrame) -> pd.DataFrame:
    """How many were flagged: of each kind's cues, by whether they were learnt, and of the classes with no cue."""

    def count(rows: pd.DataFrame) -> str:
        return f"{rows.flagged.sum()} of {len(rows)}" * bool(len(rows))

    learnt, partly, bare = found.fooled >= LEARNT, found.fooled >= PARTLY, found.kind.isna()
    columns = {"Learnt": learnt, "Partly learnt": partly & ~learnt, "Not learnt": ~partly}
    groups = {kind: found.kind == kind for kind in KINDS}
    groups |= {"none, beside classes with one": bare & (found.planted > 0), "none on any class": found.planted == 0}
    cells = {header: [count(found[own & how]) for own in groups.values()] for header, how in columns.items()}
    return pd.DataFrame(cells, pd.Index(groups, name="Cue"))


def outcomes(repairs: pd.DataFrame, *by: str) -> pd.DataFrame:
    """The means of `reliance` after each repair, over the cues that had been learnt."""
    cue = [column for column in ("data", "model", "seed", "share", "kind") if column in repairs]
    learnt = repairs.merge(repairs[(repairs.repair == "No repair") & (repairs.fooled >= LEARNT)][cue])
    means = {name.title(): (name, "mean") for name in ("fooled", "recall", "others")}
    return learnt.groupby([*by, "repair"], sort=False).agg(Cues=("kind", "size"), **means).round(3)
