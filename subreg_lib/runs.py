"""What a run is keyed on, and reading one back."""

import os
import platform
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd
from torch import nn

from subreg_lib.config import Config
from subreg_lib.data.images import Dataset
from subreg_lib.models.loading import model_digest, read_record
from subreg_lib.objective import Objective
from subreg_lib.storage import digest
from subreg_lib.version import __version__

METHOD_VERSION = 1  # raise when the same settings would train other weights
_LOOP_SETTINGS = "seed epochs batch_size lr lr_warmup weight_decay max_grad_norm min_crop tuning val_limit precision"


def run_key(objective: Objective, data: Dataset, config: Config) -> str:
    """Names the starting weights, the data and the settings this method reads; another loss's do not count."""
    settings = config.model_dump(include={*_LOOP_SETTINGS.split(), *(["plain_epochs"] if objective.parts else [])})
    images = data.train.fingerprint(), data.val.fingerprint()
    return digest(METHOD_VERSION, model_digest(objective.model), images, settings, objective.settings())


def versions() -> dict[str, str]:
    packages = ("torch", "torchvision", "timm", "accelerate")
    return {"python": platform.python_version(), "subreg": __version__, **{name: version(name) for name in packages}}


@dataclass(frozen=True)
class Run:
    folder: Path
    record: dict[str, Any]  # run.json

    @property
    def config(self) -> Config:
        return Config(**self.record["config"])

    @property
    def history(self) -> pd.DataFrame:
        """One row an epoch. Epoch 0 is the starting model; `val_` columns are from held-out images."""
        return pd.DataFrame(self.record["history"]).set_index("epoch")

    def __repr__(self) -> str:
        return f"Run({self.folder.name})"


def read_run(source: nn.Module | str | os.PathLike[str]) -> Run:
    """The run in a folder, or the one that a model came from."""
    folder: Any = getattr(source, "subreg_run", None) if isinstance(source, nn.Module) else Path(source).expanduser()
    if folder is None:
        raise ValueError("This model did not come from sr.train or from a run's folder.")
    return Run(folder, read_record(folder))
