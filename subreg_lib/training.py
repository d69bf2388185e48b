"""`sr.train`: which run is meant, whether it is stored, and what it may be trained on. loop.py does the training."""

import copy
import os
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock
from torch import nn

from subreg_lib import parallel
from subreg_lib.config import Config
from subreg_lib.data.images import Dataset
from subreg_lib.invariance import MIN_CROP, LabelsChangeError, gather_evidence
from subreg_lib.loop import fit
from subreg_lib.models.heads import adapt
from subreg_lib.models.loading import RECORD, load_weights, model_digest
from subreg_lib.models.runtime import own_random_state, placement, resolve_precision, unwrap
from subreg_lib.objective import Method, Objective
from subreg_lib.runs import run_key, save_run
from subreg_lib.storage import home, remove_scratch


def train(
    model: nn.Module,
    data: Dataset,
    method: Method = "baseline",
    config: Config | None = None,
    *,
    runs: str | os.PathLike[str] | None = None,
) -> nn.Module:
    """Fine-tune a copy of `model` on its device, with a head for `data.classes`, and save it as a run under `runs`.

        repaired = train(baseline, data, "mirror", Config(epochs=2))

    `method` is "baseline" (cross-entropy alone), "transplant", a name from `objective.REGULARISERS`, or a loss of
    your own: a function of (model, images, labels), which is added to the cross-entropy. A list, or names joined by
    "+", adds several. A finished run with the same model, data and settings is loaded; an interrupted one is resumed.
    """
    config, model = config or Config(), unwrap(model)
    if not len(data.train) or len(data.classes) < 2:
        raise ValueError(f"Training needs training images of two or more classes, and this is {data}.")
    student: Any = copy.deepcopy(model).float()
    with own_random_state(config.seed):
        adapt(student.cpu(), data.classes, config.tuning, config.prompts)  # on the CPU, a seed gives one head
    student.to(placement(model)[0])
    config = config.replace(precision=resolve_precision(student, config.precision))
    if data.natural:
        config = _allowing(config, flip=True, crop=True)
    objective = Objective(student, method, config, data.train)
    if objective.parts and config.plain_epochs >= config.epochs:
        raise ValueError(f"plain_epochs={config.plain_epochs} leaves none of the {config.epochs} epochs for {method}.")

    # The first process's word counts, here and below, so that all take the same branch.
    name = parallel.gather(f"{objective.name}-{run_key(objective, data, config)}")[0]
    folder = Path(runs or home() / "runs").expanduser().resolve() / name
    if not _finished(folder):
        data.train.check_readable()
        data.val.check_readable()
        config = _with_safe_transforms(objective, data, config, folder.parent)
        objective = Objective(student, method, config, data.train)  # a loss may depend on those
        parallel.spawn(partial(_train_once, folder, data, config, model_digest(model)), objective, config.processes)
    load_weights(student, folder)
    return student.requires_grad_(True).eval()


def _finished(folder: Path) -> bool:
    return parallel.gather((folder / RECORD).exists())[0]


def _train_once(folder: Path, data: Dataset, config: Config, start_weights: str, objective: Any) -> None:
    """A second caller waits here for the first, and then finds the run finished."""
    first = parallel.rank() == 0
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock") if first else nullcontext():
        if not _finished(folder):
            if first:
                remove_scratch(folder, older_than=0)
            state = fit(objective, data, config, folder)
            if first:
                save_run(folder, objective, config, state, start_weights)
        parallel.gather("saved")


def _allowing(config: Config, *, flip: bool, crop: bool) -> Config:
    """Fill in the two settings, unless the user has."""
    chosen = config.model_dump(include={"flip", "min_crop"}, exclude_none=True)
    return config.replace(**{"flip": flip, "min_crop": MIN_CROP if crop else 1.0} | chosen)


def _with_safe_transforms(objective: Objective, data: Dataset, config: Config, runs: Path) -> Config:
    """Train on flips and crops only if the user asks, or a model that knows the classes shows that they keep them."""
    trained_on = {name for part, _ in objective.parts for name in part.transform_names}
    if "flip" in trained_on and config.flip is False:
        raise ValueError(f"The method {objective.name!r} trains on mirror images, which flip=False rules out.")
    if config.flip is not None and config.min_crop is not None:
        return config
    evidence = parallel.gather(gather_evidence(objective.model, data.train))[0]
    must_flip = "flip" in trained_on and config.flip is None
    must_crop = bool(trained_on & {"shift", "zoom"}) and config.min_crop is None
    if (must_flip or must_crop) and not evidence.knows_classes:  # so ask a model that has learnt them untransformed
        witness = train(objective.model, data, "baseline", _allowing(config, flip=False, crop=False), runs=runs)
        evidence = parallel.gather(gather_evidence(witness, data.train))[0]
    for needed, lost, images, change, setting in [
        (must_flip, evidence.lost_to_flip, "mirror", "mirror", "flip=True"),
        (must_crop, evidence.lost_to_crop, "shifted or zoomed", "crop", f"min_crop={MIN_CROP}"),
    ]:
        if needed and lost:
            raise LabelsChangeError(
                f"The method {objective.name!r} trains on {images} images, but a {change} changes what the model takes "
                f"for {', '.join(map(repr, lost[:5]))}. If it does keep your labels, set {setting}."
            )
    flip = must_flip or (evidence.knows_classes and not evidence.lost_to_flip)
    return _allowing(config, flip=flip, crop=evidence.knows_classes and not evidence.lost_to_crop)
