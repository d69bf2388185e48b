"""One profile, model and seed: trains named runs, evaluates them, and files what comes out."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import PIL.Image
import skimage.data
import torch
from IPython.display import Image, Markdown
from matplotlib.figure import Figure
from torch import nn

from subreg_lib.attribution.explain import explain
from subreg_lib.batches import Batch, load_batch
from subreg_lib.checks import check_range
from subreg_lib.config import PROFILES, RUNS, Config, plan
from subreg_lib.data import demo
from subreg_lib.data.catalog import load_dataset
from subreg_lib.data.images import Dataset
from subreg_lib.data.pictures import read_image
from subreg_lib.evaluation import evaluate
from subreg_lib.metrics.equivariance import TRANSFORMS
from subreg_lib.models.averaging import MirrorAveraged
from subreg_lib.models.loading import load_model, model_digest
from subreg_lib.models.runtime import own_random_state
from subreg_lib.parallel import is_main_process, launch
from subreg_lib.runs import read_run
from subreg_lib.storage import home, write_json
from subreg_lib.study import tables
from subreg_lib.study.results import (
    PRIVATE,
    Examples,
    Results,
    file_name,
    output_folder,
    write_csv,
    write_examples,
    write_figure,
)
from subreg_lib.study.table import Table
from subreg_lib.training import train

EXAMPLES = 2  # the first test images, not chosen ones


@dataclass(frozen=True, repr=False)
class Trained:
    name: str
    label: str
    model: nn.Module
    folder: Path  # of its results
    settings: dict[str, Any]  # that this run alone was given

    @property
    def history(self) -> pd.DataFrame:
        return read_run(self.model).history


class Study:
    def __init__(
        self, profile: str = "demo", data_dir: str | Path | None = None, processes: int = 1, **settings: Any
    ) -> None:
        check_range("processes", processes, 1, torch.cuda.device_count() or float("inf"))
        self.profile, self.data_dir, self.processes, self.settings = profile, data_dir, processes, settings
        self._launched: set[str] = set()
        self.config = Config.from_profile(profile, **settings)
        self.folder = output_folder(profile)
        self.results = Results(self.folder / "results")
        self.own_picture = False  # whether the notebook shows a picture of the user's
        self._written: dict[Path, None] = {}

    def __repr__(self) -> str:
        return f"Study({self.profile}: {self.config.model} on {self.config.dataset}, seed {self.config.seed})"

    @cached_property
    def data(self) -> Dataset:
        return load_dataset(self.config.dataset, self.data_dir)

    @cached_property
    def pretrained(self) -> nn.Module:
        with own_random_state(0):  # a model without a checkpoint must be the same in every notebook
            return load_model(self.config.model, **self.config.model_options)

    def photograph(self, path: str | None = None) -> PIL.Image.Image:
        """The picture at `path`, or scikit-image's cup of coffee (CC0, by Rachel Michetti)."""
        self.own_picture |= path is not None
        return read_image(path) if path else PIL.Image.fromarray(skimage.data.coffee())

    def batch(self, split: str, size: int) -> Batch:
        """Images from different classes, as the model takes them."""
        return load_batch(self.pretrained, getattr(self.data, split).spread(size))

    def _launch(self, run: str, settings: dict[str, Any], evaluation: dict[str, Any] | None = None) -> None:
        """Have several processes do a step first. They store what they make, so this one then only loads it."""
        job = json.dumps([self.profile, self.data_dir, self.settings, run, settings, evaluation], default=str)
        if self.processes > 1 and job not in self._launched:
            launch(self.processes, "subreg_lib.study.run", "--job", job)
            self._launched.add(job)

    def train(self, name: str, **settings: Any) -> Trained:
        """A run from profiles.toml, trained or reloaded, after the run it starts from. Settings of None are ignored."""
        record: dict[str, Any] = {}
        settings = {key: value for key, value in settings.items() if value is not None}
        if name == "pretrained":
            model, label = self.pretrained, "Pretrained"
        else:
            config = Config.from_profile(self.profile, name, **self.settings | settings)
            steps = plan(self.profile, name, config.model)
            start = self.pretrained
            if steps["start"] != "pretrained":
                start = self.train(steps["start"]).model
                record = {"start": steps["start"], "start_weights": model_digest(start)}
            label = steps["label"]
            if steps["method"] == "averaged":
                model = MirrorAveraged(start)
            else:
                self._launch(name, settings)
                model = train(start, self.data, steps["method"], config)
                record |= {key: value for key, value in read_run(model).record.items() if key != "model"}
        folder = self.results.run_folder(self.config.model, self.config.seed, name)
        if is_main_process():
            record |= {"weights": model_digest(model), "scored_with": self._search_settings()}
            self.results.start(self.config.model, self.config.seed, name, record)
        self._written[folder] = None
        return Trained(name, label, model, folder, settings)

    def held_out(self, runs: Sequence[Trained], *terms: str) -> pd.DataFrame:
        """Each run's loss terms on the validation images, before and after its training."""
        ends = {run.label: run.history[[f"val_{term}" for term in terms]].iloc[[0, -1]] for run in runs}
        rows = {
            label: end.set_axis(["before", "after"]).set_axis(terms, axis=1).unstack() for label, end in ends.items()
        }
        return pd.DataFrame(rows).T.round(5)

    def _search_settings(self) -> dict[str, Any]:
        shared = self.config.model_dump(include={"regions", "grid", "fill", "threshold", "precision"})
        return shared | {"search": self.config.test_search}

    def evaluate(self, run: Trained, name: str, limit: int | None, **options: Any) -> pd.DataFrame:
        """`sr.evaluate` on the test split, filed as the run's `name`.csv."""
        self._launch(run.name, run.settings, {"name": name, "limit": limit, **options})
        options = self._search_settings() | {"workers": self.config.workers} | options
        scores = evaluate(run.model, self.data.test, limit, cache=home() / "cache" / "scores", shard=True, **options)
        if is_main_process():
            write_csv(scores, run.folder / f"{name}.csv")
        return scores

    def accuracy(self, run: Trained) -> float:
        """On the whole test split."""
        return float(self.evaluate(run, "accuracy", None, metrics=()).correct.mean())

    def search_scores(self, run: Trained) -> pd.DataFrame:
        """Paper A's metrics by search, on `search_limit` test images. Also stores the accuracy."""
        self.accuracy(run)
        return self.evaluate(run, "smdl", self.config.search_limit)

    def box_scores(self, run: Trained, method: str, *, prompt_mean: bool = False) -> pd.DataFrame:
        """A dense explainer's box metrics. Also stores the accuracy."""
        self.accuracy(run)
        limit = (self.config.scorecam_limit if method == "scorecam" else None) or self.config.dense_limit
        name, options = (f"{method}_mean", {"prompt_mean": True}) if prompt_mean else (method, {})
        return self.evaluate(run, name, limit, method=method, metrics=["boxes"], **options)

    def score(self, run: Trained) -> pd.DataFrame:
        """All that the papers' main tables need of a run. Returns the search's rows."""
        for method in () if isinstance(run.model, MirrorAveraged) else ("gradcam", "grad_eclip"):
            self.box_scores(run, method)
        return self.search_scores(run)

    def equivariance(self, run: Trained, method: str, limit: int | None = None) -> pd.DataFrame:
        """By default on `equivariance_limit` test images."""
        limit = limit or self.config.equivariance_limit
        return self.evaluate(run, f"{method}_equivariance", limit, method=method, metrics=["boxes", "equivariance"])

    def with_other_fill(self, run: Trained) -> pd.DataFrame:
        """The overlap metrics with the hidden-pixel colour that training did not use."""
        fill = "mean" if self.config.fill == "black" else "black"
        return self.evaluate(run, "smdl_other_fill", self.config.search_limit, metrics=["overlap"], fill=fill)

    def at_precision(self, run: Trained, precision: str) -> pd.DataFrame:
        """The overlap metrics on `equivariance_limit` test images."""
        limit = self.config.equivariance_limit
        return self.evaluate(run, f"smdl_{precision}", limit, metrics=["overlap"], precision=precision)

    def examples(self, run: Trained, method: str = "smdl", transforms: Sequence[str] = ("flip",)) -> Examples:
        """Explanations of the first test images and of their transformed copies, all for the original's class."""
        images, _, boxes = self.batch("test", EXAMPLES)
        settings = {"method": method, **self._search_settings()}
        found = {"original": explain(run.model, images, **settings)}
        for name in transforms:
            targets = [e.target for e in found["original"]]
            found[name] = explain(run.model, TRANSFORMS[name](images), target=targets, **settings)
        private = "" if self.data.synthetic else PRIVATE
        write_json(run.folder / f"example_boxes{private}.json", [own.tolist() for own in boxes])
        write_examples(found, run.folder / f"{method}{private}.npz")
        return found

    def table(self, name: str, *runs: Trained) -> Table:
        """This model's results so far, without the paper's rows; given `runs`, only those and the controls."""
        table = tables.build(name, self.results, only_model=self.config.model)
        if table is None:
            raise FileNotFoundError(f"There are no results for {name} yet. Run: make reproduce PROFILE={self.profile}")
        controls = [RUNS[control]["label"] for control in ("baseline", "continued", "masked", "averaged")]
        return table.only(*controls, tables.EXPLAINERS["uniform"], *(run.label for run in runs)) if runs else table

    def show(self, item: Table | Figure, name: str | None = None) -> Image | Markdown:
        """Save a table (as CSV, Markdown and LaTeX) or a named figure, and display it.

        A figure with pictures in it is private, and so never published, unless they are known to be ours.
        """
        folder = self.folder / "figures"
        if isinstance(item, Table):
            self._written |= dict.fromkeys(item.write(folder))
            return Markdown(item.markdown())
        has_pictures = any(axes.images for axes in item.axes)
        ours = self.config.dataset in demo.SIZES and not self.own_picture and not self.results.private
        default = self.config.model == next(iter(PROFILES[self.profile]["models"]))
        stem = name if default else f"{name}.{file_name(self.config.model)}"
        path = folder / (f"{stem}{'' if ours else PRIVATE}.jpg" if has_pictures else f"{stem}.png")
        self._written[write_figure(item, path)] = None
        return Image(path.read_bytes())

    def written(self) -> None:
        """Print what this notebook wrote, relative to the output folder."""
        for path in self._written:
            print(path.relative_to(home()).as_posix())
