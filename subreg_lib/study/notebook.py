"""What a notebook starts from, and where its results and figures go. The experiment itself is in the notebook."""

import os
import sys
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
from torch import nn
lazy from IPython.display import Image

import subreg_lib as sr
from subreg_lib import parallel
from subreg_lib.config import PROFILES, plan
from subreg_lib.data import demo
from subreg_lib.models.averaging import MirrorAveraged
from subreg_lib.models.loading import model_digest
from subreg_lib.models.runtime import own_random_state
from subreg_lib.progress import watched
from subreg_lib.storage import CHECKOUT
from subreg_lib.study.parameters import as_mapping, check_parameters
from subreg_lib.study.results import PRIVATE, Examples, Results, file_name, output_folder, write_examples, write_rows
from subreg_lib.study.tables import Table
from subreg_lib.transforms import FLIP
lazy from subreg_lib.study import plots


class Notebook:
    def __init__(
        self,
        profile: str,
        data_dir: str | None = None,
        model_name: str | None = None,
        seed: int | str = 0,
        settings: dict[str, Any] | str = "",
        processes: int | str = 1,
    ) -> None:
        if "IPython" in sys.modules and (shell := sys.modules["IPython"].get_ipython()):
            check_parameters(shell.history_manager.input_hist_parsed)
            if watched() and Path.cwd() == CHECKOUT / "notebooks":  # paths then mean what they do to `make`
                os.chdir(CHECKOUT)
        given = {"seed": seed, "processes": processes} | ({"model": model_name} if model_name else {})
        self.profile, self.data_dir, self.settings = profile, data_dir, given | as_mapping("settings", settings or {})
        self.model_name, self.folder = self.config().model, output_folder(profile)
        self.results, self.shows_own_picture = Results(self.folder / "results"), False

    def __repr__(self) -> str:
        return f"Notebook({self.profile}: {self.model_name} on {self.config().dataset}, seed {self.config().seed})"

    def config(self, run: str | None = None, **settings: Any) -> sr.Config:
        """The profile's settings, or one of its runs'. Keywords change them, unless they are None."""
        chosen = {name: value for name, value in settings.items() if value is not None}
        return sr.Config.from_profile(self.profile, run, **self.settings | chosen)

    @cached_property
    def data(self) -> sr.Dataset:
        return sr.load_dataset(self.config().dataset, str(self.data_dir) if self.data_dir else None)

    @cached_property
    def pretrained(self) -> nn.Module:
        with own_random_state(0):  # a model without a checkpoint must be the same in every notebook
            return sr.load_model(self.model_name, **self.config().model_options)

    @cached_property
    def baseline(self) -> nn.Module:
        """Notebook 02's: loaded, or trained now if that has not run."""
        self._file("baseline", model := sr.train(self.pretrained, self.data, "baseline", self.config("baseline")))
        return model

    def start(self, run: str) -> nn.Module:
        """The model that the profile starts this run from."""
        return getattr(self, plan(self.profile, run, self.model_name)["start"])

    def store(self, run: str, model: nn.Module, *, cams: bool = False, **evaluations: pd.DataFrame) -> None:
        """File rows for notebook 11's tables. These also need the accuracy on the whole test split, and with `cams`
        the box metrics of Grad-CAM and Grad-ECLIP."""
        config, folder = self.config(), self._file(run, model)
        evaluations["accuracy"] = sr.evaluate(model, self.data.test, metrics=(), config=config, shard=True)
        for method in ("gradcam", "grad_eclip") if cams else ():
            options: dict[str, Any] = {"method": method, "metrics": ["boxes"], "config": config, "shard": True}
            evaluations[method] = sr.evaluate(model, self.data.test, config.dense_limit, **options)
        for name, rows in evaluations.items() if parallel.rank() == 0 else ():
            write_rows(rows, folder / f"{name}.csv")

    def examples(self, run: str, model: nn.Module, method: str = "smdl", moves: Sequence[Any] = (FLIP,)) -> Examples:
        """Explain and file the first two test images and their moved copies, all for the original's class."""
        images, _, boxes = sr.load_batch(model, self.data.test.spread(2))
        found = {"original": sr.explain(model, images, method=method, config=self.config())}
        targets = [e.target for e in found["original"]]
        for move in moves:
            found[move.name] = sr.explain(model, move(images), method=method, target=targets, config=self.config())
        write_examples(found, boxes, self._file(run, model), method, "" if self.data.synthetic else PRIVATE)
        return found

    def _file(self, run: str, model: nn.Module) -> Path:
        """The run's folder of results, with a record of what they are results of."""
        config, record = self.config(), sr.read_run(model).record if hasattr(model, "subreg_run") else {}
        if isinstance(model, MirrorAveraged):
            record = {"start_weights": model_digest(model.model)}
        if run != "pretrained" and record.get("start_weights") not in (None, model_digest(self.pretrained)):
            record["start"] = "baseline"
        scored_with = config.search_fields | {"search": config.test_search, "precision": config.precision}
        record |= {"weights": model_digest(model), "scored_with": scored_with | {"data": self.data.test.fingerprint()}}
        seed = record.get("config", {}).get("seed", config.seed)
        return self.results.open(self.model_name, seed, run, record | {"model": self.model_name})

    def show(self, item: Any, name: str | None = None) -> Any:
        """Save a table, or a figure under this name, and display it. Only our own pictures are ever published."""
        if item is None or isinstance(item, Table):
            return item and item.write(self.folder / "figures")
        ours = self.config().dataset in demo.SIZES and not self.shows_own_picture and not self.results.private
        if self.model_name != next(iter(PROFILES[self.profile]["models"])):
            name = f"{name}.{file_name(self.model_name)}"
        has_pictures = any(axes.images for axes in item.axes)
        file = f"{name}{'' if ours else PRIVATE}.jpg" if has_pictures else f"{name}.png"
        return Image(plots.save(item, self.folder / "figures" / file))
