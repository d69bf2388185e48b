"""`sr.train`: the one loop behind every method."""

import copy
import math
import os
import time
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from filelock import FileLock
from torch import Tensor, nn
from torch.utils.data import DataLoader

from subreg_lib import parallel
from subreg_lib.batches import load_batches, loader_options
from subreg_lib.config import Config
from subreg_lib.data.images import Dataset, ImageSet
from subreg_lib.evaluation import evaluate
from subreg_lib.models.heads import adapt
from subreg_lib.models.loading import RECORD, load_weights, save_model
from subreg_lib.models.preprocessing import Preprocessing, preprocessing_of
from subreg_lib.models.runtime import own_random_state, placement, resolve_precision, unwrap
from subreg_lib.objective import Objective
from subreg_lib.progress import progress
from subreg_lib.runs import run_key, versions
from subreg_lib.storage import atomic, digest, home

CHECKPOINT, CHECKPOINT_SECONDS = "checkpoint.pt", 60


def train(
    model: nn.Module,
    data: Dataset,
    method: str = "baseline",
    config: Config | None = None,
    *,
    runs: str | os.PathLike[str] | None = None,
) -> nn.Module:
    """Fine-tune a copy of `model`, with a head for `data.classes`, and save it as a run under `runs`.

    `method` is "baseline", "subr", "gc", "cgc", "mirror", "masked", or several joined by "+". A finished run with the
    same starting weights, data and settings is loaded instead, and an interrupted one is resumed.
    """
    config = config or Config()
    if not len(data.train) or len(data.classes) < 2:
        raise ValueError(f"Training needs training images of two or more classes, and this is {data}.")
    accelerator = Accelerator(cpu=parallel.join().device.type == "cpu")
    student: Any = copy.deepcopy(unwrap(model)).float()
    with own_random_state(config.seed):
        adapt(student.cpu(), data.classes, config.tuning, config.prompts)
    student.to(accelerator.device)
    config = config.replace(precision=resolve_precision(student, config.precision))
    objective = Objective(student, method, config)
    if objective.parts and config.plain_epochs >= config.epochs:
        raise ValueError(f"plain_epochs={config.plain_epochs} leaves none of the {config.epochs} epochs for {method}.")

    key = run_key(objective, data, config)
    folder = Path(runs or home() / "runs").expanduser().resolve() / f"{method}-{key}"
    folder.mkdir(parents=True, exist_ok=True)
    # A second caller waits here for the first, and then finds the run finished.
    with FileLock(folder / ".lock") if accelerator.is_main_process else nullcontext():
        accelerator.wait_for_everyone()
        if not (folder / RECORD).exists():
            data.train.check_readable()
            data.val.check_readable()
            state = _fit(objective, data, config, accelerator, folder / CHECKPOINT, method)
            if accelerator.is_main_process:
                record = {"key": key, "method": method, "config": config.model_dump(mode="json")}
                record |= {"versions": versions(), "device": accelerator.device.type}
                save_model(student, folder, record | {"seconds": state["seconds"], "history": state["history"]})
                (folder / CHECKPOINT).unlink(missing_ok=True)
        accelerator.wait_for_everyone()
    load_weights(student, folder)
    return student.requires_grad_(True).eval()


@torch.enable_grad()
def _fit(
    objective: Objective, data: Dataset, config: Config, accelerator: Accelerator, checkpoint: Path, label: str
) -> dict[str, Any]:
    model = objective.model
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    # Biases, norms and learnt tokens are not decayed.
    decayed = {name for name, p in trainable.items() if p.ndim > 1 and name.endswith("weight")}
    groups = [
        {"params": [p for name, p in trainable.items() if (name in decayed) == decay], "weight_decay": rate}
        for decay, rate in ((True, config.weight_decay), (False, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, lr=config.lr, fused=True)

    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location="cpu", weights_only=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        state = saved["state"]
    else:
        before = {"epoch": 0, **_validate(objective, data.val, config)}
        state = {"step": 0, "seconds": 0.0, "sums": {}, "history": [before]}

    per_epoch = math.ceil(len(data.train) / config.batch_size)
    steps = config.epochs * per_epoch
    wrapped, optimizer = accelerator.prepare(objective, optimizer)
    batches = _batches(len(data.train), config)[state["step"] :]
    loader = _loader(_Augmented(data.train, preprocessing_of(model), config), batches, accelerator)
    saved_at = clock = time.monotonic()
    for batch, (images, labels, seeds) in progress(
        zip(batches, loader, strict=True), f"training {label}", len(batches)
    ):
        count = len(batch[accelerator.process_index :: accelerator.num_processes])
        step, epoch = state["step"], state["step"] // per_epoch + 1
        plain = epoch <= config.plain_epochs
        model.train(config.tuning == "full")  # a frozen backbone keeps its batch statistics and drops nothing
        for group in optimizer.param_groups:
            group["lr"] = config.lr * _schedule(step, steps, config.lr_warmup)
        # Each step has its own seed, so a resumed run draws what an unbroken one does.
        with own_random_state(_seed(config.seed, "step", step, accelerator.process_index), accelerator.device):
            loss, logged = wrapped(images.to(accelerator.device), labels.to(accelerator.device), plain, seeds.tolist())
            # Processes' gradients are averaged, and their shares of a batch can differ.
            accelerator.backward(loss * (count * accelerator.num_processes / len(batch)))
        logged["gradient_norm"] = float(accelerator.clip_grad_norm_(trainable.values(), config.max_grad_norm))
        state["sums"] = _add(state["sums"], gather_object([(count, logged)]), f"step {step + 1}")
        optimizer.step()
        optimizer.zero_grad()
        state["step"] += 1
        state["seconds"] += time.monotonic() - clock

        if state["step"] % per_epoch == 0:
            means = _means(state["sums"])
            _check_gate(means, config, epoch)
            # A regulariser can cost more than the training did, so it is only validated before and after.
            held_out = _validate(objective, data.val, config, plain=epoch < config.epochs)
            state["history"].append({"epoch": epoch, **means, **held_out})
            state["sums"] = {}
        if accelerator.is_main_process and time.monotonic() - saved_at > CHECKPOINT_SECONDS:
            with atomic(checkpoint) as scratch:
                torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "state": state}, scratch)
            saved_at = time.monotonic()
        clock = time.monotonic()
    return state


def _schedule(step: int, steps: int, warmup: float) -> float:
    """A linear rise over the first `warmup` of the steps, then half a cosine."""
    rising = int(warmup * steps)
    if step < rising:
        return (step + 1) / rising
    return (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2


def _seed(*parts: object) -> int:
    return int(digest(*parts), 16) >> 1


class _Augmented(torch.utils.data.Dataset):
    """All epochs end to end. An item's crop and its loss's seed depend on its position alone."""

    def __init__(self, images: ImageSet, preprocessing: Preprocessing, config: Config) -> None:
        self.images, self.preprocessing, self.config = images, preprocessing, config

    def __getitem__(self, position: int) -> tuple[Tensor, int, int]:
        picture, label, _ = self.images[position % len(self.images)]
        with own_random_state(_seed(self.config.seed, "crop", position)):
            image = self.preprocessing.for_training(picture, self.config.min_crop)
        return image, label, _seed(self.config.seed, "loss", position)


def _batches(size: int, config: Config) -> list[Tensor]:
    """Every step's positions in `_Augmented`."""
    generator = torch.Generator().manual_seed(config.seed)
    epochs = (epoch * size + torch.randperm(size, generator=generator) for epoch in range(config.epochs))
    return [batch for positions in epochs for batch in positions.split(config.batch_size)]


def _loader(dataset: _Augmented, batches: list[Tensor], accelerator: Accelerator) -> DataLoader:
    """This process's share of each batch. With no share it still has to take the step, so it borrows a sample."""
    rank, processes = accelerator.process_index, accelerator.num_processes
    shares = (batch[rank::processes].tolist() or batch[:1].tolist() for batch in batches)
    return DataLoader(dataset, batch_sampler=shares, **loader_options(accelerator.device, dataset.config.workers))


def _add(sums: dict[str, float], batches: list[tuple[int, dict[str, float]]], where: str) -> dict[str, float]:
    """Add batches' means to running sums, refusing any that is not finite before it reaches the weights."""
    total = Counter(sums)
    for count, logged in batches:
        if bad := [name for name, value in logged.items() if not math.isfinite(value)]:
            raise FloatingPointError(
                f"The loss is not finite at {where} ({', '.join(bad)}). Lower lr or the regulariser's weight, "
                "and check the starting weights."
            )
        total.update({name: count * value for name, value in logged.items()}, count=count)
    return dict(total)


def _means(sums: dict[str, float]) -> dict[str, float]:
    return {name: value / sums["count"] for name, value in sums.items() if name != "count"}


def _validate(objective: Objective, images: ImageSet, config: Config, plain: bool = False) -> dict[str, float]:
    """The method's own terms on held-out images, with the same random draws each time."""
    if not len(images):
        return {}
    model, images = objective.model.eval(), images.spread(config.val_limit)
    parts = parallel.my_share(
        [images[start : start + config.batch_size] for start in range(0, len(images), config.batch_size)]
    )
    batches = []
    for part, (inputs, labels, _) in zip(parts, load_batches(model, parts, config.workers), strict=True):
        with torch.no_grad(), own_random_state(_seed(config.seed, part.records[0].name), placement(model)[0]):
            batches.append((len(labels), objective(inputs, labels, plain)[1]))
    means = _means(_add({}, parallel.collect(batches), "validation"))
    if plain and objective.parts:
        del means["loss"]
    rows = evaluate(model, images, metrics=(), precision=config.precision, shard=True, workers=config.workers)
    means["accuracy"] = float(rows.correct.mean())
    return {f"val_{name}": value for name, value in means.items()}


def _check_gate(means: dict[str, float], config: Config, epoch: int) -> None:
    if means.get("passed") == 0:
        raise RuntimeError(
            f"No sample passed the ranking loss's gate in epoch {epoch}: {means['correct']:.0%} were classified "
            f"correctly, {means['confident']:.0%} also above min_confidence={config.min_confidence}, and none reached "
            f"threshold={config.threshold} within max_area={config.max_area}. Start from a trained baseline, or "
            "loosen those settings."
        )
