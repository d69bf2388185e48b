"""A run: its key, its checkpoint while it trains, and saving and reading it when it has finished."""

import os
import pickle
import platform
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import nn

from subreg_lib import parallel
from subreg_lib.config import Config
from subreg_lib.data.images import Dataset
from subreg_lib.keys import key
from subreg_lib.models.loading import model_digest, read_record, save_model
from subreg_lib.models.runtime import placement
from subreg_lib.objective import Objective
from subreg_lib.storage import atomic
from subreg_lib.version import __version__

METHOD_VERSION = 2  # raise when the same settings would train other weights
CHECKPOINT, CHECKPOINT_SECONDS = "checkpoint.pt", 60
SCHEDULE = {"batch_size", "lr", "lr_warmup", "weight_decay", "max_grad_norm", "min_crop", "flip", "tuning"}


def run_key(objective: Objective, data: Dataset, config: Config) -> str:
    """Names the starting model, the data, the losses and the loop's settings. Another loss's settings do not count."""
    loop = {"seed", "epochs", "val_limit", "precision", *SCHEDULE, *(["plain_epochs"] if objective.parts else [])}
    images, model = (data.train.fingerprint(), data.val.fingerprint()), objective.model
    return key(METHOD_VERSION, model_digest(model), model, images, config.model_dump(include=loop), objective.parts)


@dataclass
class Progress:
    """How far a training has come."""

    step: int = 0
    seconds: float = 0.0  # spent on the steps
    logged: list[tuple[int, dict[str, float]]] = field(default_factory=list)  # this epoch's batch sizes and values
    history: list[dict[str, float]] = field(default_factory=list)


class Checkpoint:
    def __init__(self, folder: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self.file, self.model, self.optimizer, self.saved_at = folder / CHECKPOINT, model, optimizer, time.monotonic()

    def resume(self) -> Progress:
        """Restore the model and the optimiser. With no checkpoint, or a damaged one, training starts afresh."""
        saved = None
        with suppress(OSError, RuntimeError, EOFError, pickle.UnpicklingError):
            saved = torch.load(self.file, map_location="cpu", weights_only=True)
        if saved is None:
            return Progress()
        self.model.load_state_dict(saved["model"])
        self.optimizer.load_state_dict(saved["optimizer"])
        return Progress(**saved["state"])

    def save_if_due(self, state: Progress) -> None:
        if parallel.rank() == 0 and time.monotonic() - self.saved_at > CHECKPOINT_SECONDS:
            saved = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict(), "state": asdict(state)}
            with atomic(self.file) as scratch:
                torch.save(saved, scratch)
            self.saved_at = time.monotonic()


def save_run(folder: Path, objective: Objective, config: Config, state: Progress, start_weights: str) -> None:
    versions = {"python": platform.python_version(), "subreg": __version__}
    record = {
        "key": folder.name.rpartition("-")[2],
        "method": objective.name,
        "config": config.model_dump(mode="json"),
        "start_weights": start_weights,
        "versions": versions | {name: version(name) for name in ("torch", "torchvision", "timm")},
        "device": placement(objective.model)[0].type,
        "seconds": state.seconds,
        "history": state.history,
    }
    save_model(objective.model, folder, record)
    (folder / CHECKPOINT).unlink(missing_ok=True)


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
