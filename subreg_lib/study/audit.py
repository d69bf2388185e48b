"""Notebook 12: score a model of yours on your pictures, repair it, compare, and export."""

import sys
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from IPython.display import Image, Markdown
from torch import nn

from subreg_lib import cost
from subreg_lib.attribution.explain import explain
from subreg_lib.attribution.paths import SELECTED
from subreg_lib.batches import load_batch
from subreg_lib.checks import check_choice, check_range
from subreg_lib.config import Config
from subreg_lib.data.images import UNLABELLED, Dataset, ImageSet
from subreg_lib.evaluation import evaluate
from subreg_lib.models import vit
from subreg_lib.models.export import export
from subreg_lib.models.heads import class_ids, has_mlp_head, readable
from subreg_lib.models.loading import model_digest
from subreg_lib.models.prompts import prompt_layout
from subreg_lib.objective import Objective
from subreg_lib.runs import read_run
from subreg_lib.storage import CHECKOUT, digest, home
from subreg_lib.study import plots
from subreg_lib.study.results import file_name, write_csv, write_figure
from subreg_lib.study.table import CI, Table, mean_and_interval, paired_difference
from subreg_lib.training import train

SCORES = {
    "Stability": "stability",
    "Flip IoU": "flip_iou",
    "Unreached": "unreached",
    "Area": "area",
    "On object": "epg",
}


class Scored(NamedTuple):
    label: str
    model: nn.Module
    predictions: pd.DataFrame  # of the whole test split
    rows: pd.DataFrame  # of the searched images


def announce(step: str, model: nn.Module, config: Config, passes: float) -> None:
    seconds = passes * cost.pass_seconds(model, config.precision)
    print(f"{step} takes {cost.in_words(seconds)} here, less if some of it is stored.", file=sys.stderr, flush=True)


def announced_training(model: nn.Module, data: Dataset, method: str, config: Config) -> nn.Module:
    passes = cost.training_passes(method, config, cost.region_count(model, config))
    step = f"Training ({method}, {config.epochs} epochs of {len(data.train)} images)"
    announce(step, model, config, passes * (config.epochs * len(data.train) + len(data.val)))
    return train(model, data, method, config)


class Audit:
    def __init__(
        self, model: nn.Module, data: Dataset, config: Config, limit: int, search: str | None, method: str | None
    ) -> None:
        """`search` is by default the drafted one where the model allows it. `method` is the repair's, if any."""
        check_range("limit", limit, 1)
        if not len(data.test):
            raise ValueError(f"There are no test images to audit in {data}: each class needs two or more pictures.")
        self.search = search or ("draft" if vit.is_stock(model) else "exact")
        check_choice("search", self.search, ("draft", "exact"))
        self.model, self.data, self.limit, self.method = model, data, limit, method
        self.config = config if vit.is_stock(model) else config.replace(search="exact")
        Objective(model, method or "baseline", self.config)  # a misspelt method fails now, not after the audit
        data.test.check_readable()
        key = digest(model_digest(model), data.test.fingerprint(), config.model_dump(), limit, self.search, method)
        self.folder = home() / "out" / "audit" / f"{file_name(data.test.root.name)}-{key[:8]}"

    def __repr__(self) -> str:
        return f"Audit({type(self.model).__name__} on {self.data}; {self.search} search with early stop)"

    @property
    def _search_settings(self) -> dict[str, Any]:
        shared = self.config.model_dump(include={"regions", "grid", "fill", "threshold", "precision"})
        return shared | {"search": self.search, "early_stop": True}

    def _score(self, label: str, model: nn.Module) -> Scored:
        test, count = self.data.test, min(self.limit, len(self.data.test))
        passes = 2 * cost.search_passes(self.search, cost.region_count(model, self.config), SELECTED)
        announce(f"Auditing {count} images", model, self.config, count * passes + len(test) * bool(test.classes))
        cache = home() / "cache" / "scores"
        rows = evaluate(model, test, self.limit, cache=cache, **self._search_settings)
        predictions = (
            evaluate(model, test, metrics=(), precision=self.config.precision, cache=cache) if test.classes else rows
        )
        names = {r.name: readable(test.classes[r.label]) for r in test.records if r.label != UNLABELLED}
        guesses = class_ids(model)
        fallback = [f"predicted {readable(guesses[i]) if guesses else i}" for i in rows.predicted]
        rows.insert(1, "class", [names.get(*pair) for pair in zip(rows.image, fallback, strict=True)])
        write_csv(rows, self.folder / f"{label.lower()}.csv")
        return Scored(label, model, predictions, rows)

    def before(self) -> Scored:
        return self._score("Before", self.model)

    def repair(self) -> Scored | None:
        """Fine-tune on the training split and score again. None if there is no method, or nothing to train on."""
        if not self.method or not len(self.data.train):
            print("No repair:", "it needs labelled training images." if self.method else "no method was chosen.")
            return None
        # Under the model's own classes, so that it keeps every output even if the folder has only some.
        known = class_ids(self.model)
        data = self.data.keep_classes(known) if known and set(self.data.classes) <= set(known) else self.data
        return self._score("After", announced_training(self.model, data, self.method, self.config))

    def _show(self, name: str, title: str, rows: list[dict[str, Any]], note: str) -> Table:
        note += f" Search: {self.search}, with early stop. On object is the share of the selection inside the boxes."
        table = Table(name, title, pd.DataFrame(rows), note, blank="missing")
        table.write(self.folder)
        return table

    def summary(self, before: Scored, after: Scored | None = None) -> Table:
        """Means with intervals; given `after`, also the change, paired by image."""

        def row(label: str, statistic: Any, *models: Scored) -> dict[str, Any]:
            found = {"Accuracy": statistic(*(m.predictions for m in models), "correct")}
            found |= {header: statistic(*(m.rows for m in models), column) for header, column in SCORES.items()}
            cells = {
                name + part: value for name, pair in found.items() for part, value in zip(("", CI), pair, strict=True)
            }
            return {"Model": label, "Images": len(before.rows), **cells, "No box": before.rows.epg.isna().sum()}

        rows = [row(m.label, mean_and_interval, m) for m in (before, after) if m]
        rows += [row("Change", paired_difference, after, before)] if after else []
        note = f"Means with 95% intervals. Accuracy is on all {len(self.data.test)} test images."
        return self._show("summary", "How stable the explanations are, and where they lie", rows, note)

    def by_class(self, scored: Scored, most: int = 20) -> Markdown:
        """The least stable classes first. The file has them all."""
        groups = scored.rows.astype({"correct": float}).groupby("class")
        means = groups[["correct", *SCORES.values()]].mean().set_axis(["Accuracy", *SCORES], axis=1)
        frame = means.sort_values("Stability").rename_axis("Class").reset_index()
        frame.insert(1, "Images", frame.Class.map(groups.size()))
        note = "Means over a class's searched images. With few of them, read these as leads."
        table = self._show("by_class", "By class, least stable first", frame.to_dict("records"), note)
        return Markdown(table.head(most).markdown())

    def worst_cases(self, before: Scored, after: Scored | None = None, count: int = 3) -> Image:
        """The least stable images and those furthest off the object, as they were before any repair."""
        reached = before.rows[before.rows.unreached == 0] if not before.rows.unreached.all() else before.rows
        worst = dict.fromkeys(reached.nsmallest(count, "stability").image, "unstable")
        others = reached[~reached.image.isin(worst) & reached.epg.notna()]
        worst |= dict.fromkeys(others.nsmallest(count, "epg").image, "off the object")
        test, records = self.data.test, {record.name: record for record in self.data.test.records}
        images, _, boxes = load_batch(self.model, ImageSet(test.root, [records[name] for name in worst], test.classes))
        found = {}
        for scored in filter(None, (before, after)):
            originals = explain(scored.model, images, **self._search_settings)
            mirrors = explain(
                scored.model, images.flip(-1), target=[e.target for e in originals], **self._search_settings
            )
            found[scored.label] = {"original": originals, "flip": mirrors}
        figure = plots.cases(found, [f"{why}\n{Path(name).name}" for name, why in worst.items()], boxes)
        return Image(write_figure(figure, self.folder / f"worst_{'after' if after else 'before'}.jpg").read_bytes())

    def export(self, after: Scored | None) -> None:
        """Write the repaired weights for plain timm or transformers, and say where everything is."""
        lines = {"Tables, per-image scores and figures": self.folder}
        if after and (prompt_layout(after.model)[0] or has_mlp_head(after.model)):
            lines["The repaired model, for sr.load_model"] = read_run(after.model).folder
        elif after:
            lines["The repaired model"] = target = self.folder / f"model-{model_digest(after.model)[:8]}"
            if not target.exists():
                export(after.model, target)
        for what, path in lines.items():
            print(f"{what}: {path.relative_to(CHECKOUT) if path.is_relative_to(CHECKOUT) else path}")
