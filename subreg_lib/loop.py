"""The one training loop behind every method."""

import math
import time
from pathlib import Path

import numpy as np
import torch
from timm.optim import param_groups_weight_decay
from timm.scheduler import CosineLRScheduler
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from subreg_lib import parallel
from subreg_lib.batches import load_batches, seed_for, training_batches
from subreg_lib.config import Config
from subreg_lib.data.images import Dataset, ImageSet
from subreg_lib.evaluation import evaluate
from subreg_lib.models.runtime import own_random_state, placement
from subreg_lib.objective import Objective
from subreg_lib.progress import progress
from subreg_lib.runs import Checkpoint, Progress

type Logged = list[tuple[int, dict[str, float]]]  # batches' sizes, with their mean loss, terms and statistics


@torch.inference_mode(False)  # which also turns gradients on
def fit(objective: Objective, data: Dataset, config: Config, folder: Path) -> Progress:
    model, device = objective.model, placement(objective.model)[0]
    per_epoch = math.ceil(len(data.train) / config.batch_size)
    optimizer, schedule = _optimiser(model, config, steps := config.epochs * per_epoch)
    checkpoint = Checkpoint(folder, model, optimizer)
    state = checkpoint.resume()
    state.history = state.history or [{"epoch": 0, **_validate(objective, data.val, config)}]
    # Some parameters take no part in a pass, such as DINOv2's mask token.
    run = DistributedDataParallel(objective, find_unused_parameters=True) if parallel.count() > 1 else objective

    batches, clock = training_batches(model, data.train, config, state.step), time.monotonic()
    for batch in progress(batches, f"training {objective.name}", steps - state.step):
        epoch = state.step // per_epoch + 1
        model.train(config.tuning == "full")  # a frozen backbone keeps its batch statistics and drops nothing
        schedule.step_update(state.step)
        # Each step has its own seed, so a resumed run draws what an unbroken one does.
        with own_random_state(seed_for(config.seed, "step", state.step, parallel.rank()), device):
            loss, values = run(batch.images, batch.labels, epoch <= config.plain_epochs, batch.seeds)
            # Processes' gradients are averaged, and their parts of a batch can differ in size.
            (loss * (batch.size * parallel.count() / batch.whole_size)).backward()
        values["gradient_norm"] = float(nn.utils.clip_grad_norm_(model.parameters(), config.max_grad_norm))
        state.logged += _finite(parallel.gather((batch.size, values)), f"step {state.step + 1}")
        optimizer.step()
        optimizer.zero_grad()
        state.step += 1
        state.seconds += time.monotonic() - clock

        if state.step % per_epoch == 0:
            means, state.logged = _means(state.logged), []
            _check_gate(means, config, epoch)
            # A regulariser can cost more than the training did, so it is only validated before and after.
            held_out = _validate(objective, data.val, config, plain=epoch < config.epochs)
            state.history.append({"epoch": epoch, **means, **held_out})
        checkpoint.save_if_due(state)
        clock = time.monotonic()
    return state


def _optimiser(model: nn.Module, config: Config, steps: int) -> tuple[torch.optim.AdamW, CosineLRScheduler]:
    """AdamW, with no decay on biases, norms and learnt tokens. Its rate rises linearly, then falls as a cosine."""
    tokens = [name for name, _ in model.named_parameters() if not name.endswith("weight")]
    optimizer = torch.optim.AdamW(param_groups_weight_decay(model, config.weight_decay, tokens), config.lr, fused=True)
    rising = min(int(config.lr_warmup * steps), steps - 1)
    warmup = {"warmup_t": rising, "warmup_lr_init": config.lr / (rising + 1), "warmup_prefix": True}
    return optimizer, CosineLRScheduler(optimizer, steps - rising, t_in_epochs=False, **warmup)


def _validate(objective: Objective, images: ImageSet, config: Config, plain: bool = False) -> dict[str, float]:
    """The method's own terms on held-out images, with the same random draws each time."""
    if not len(images):
        return {}
    model, images = objective.model.eval(), images.spread(config.val_limit)
    parts, logged = parallel.my_share(images.parts(config.batch_size)), []
    for part, (inputs, labels, _) in zip(parts, load_batches(model, parts, config.workers), strict=True):
        seed = seed_for(config.seed, part.records[0].name)
        # A user's loss may take gradients inside.
        with torch.set_grad_enabled(objective.has_own_loss and not plain), own_random_state(seed, inputs.device):
            logged.append((len(labels), objective(inputs, labels, plain)[1]))
    means = _means(_finite(parallel.collect(logged), "validation"))
    if plain and objective.parts:
        del means["loss"]
    rows = evaluate(
        model, images, metrics=(), precision=config.precision, cache=False, shard=True, workers=config.workers
    )
    return {f"val_{name}": value for name, value in (means | {"accuracy": float(rows.correct.mean())}).items()}


def _means(logged: Logged) -> dict[str, float]:
    sizes, values = zip(*logged, strict=True)
    return {name: float(np.average([one[name] for one in values], weights=sizes)) for name in values[0]}


def _finite(logged: Logged, where: str) -> Logged:
    """Refuse a loss that is not finite, before it reaches the weights."""
    if bad := sorted({name for _, values in logged for name, value in values.items() if not math.isfinite(value)}):
        raise FloatingPointError(
            f"The loss is not finite at {where} ({', '.join(bad)}). Lower lr or the regulariser's weight, "
            "and check the starting weights."
        )
    return logged


def _check_gate(means: dict[str, float], config: Config, epoch: int) -> None:
    if means.get("passed") == 0:
        raise RuntimeError(
            f"No sample passed the ranking loss's gate in epoch {epoch}: {means['correct']:.0%} were classified "
            f"correctly, {means['confident']:.0%} also above min_confidence={config.min_confidence}, and none reached "
            f"threshold={config.threshold} within max_area={config.max_area}. Start from a trained baseline, or "
            "loosen those settings."
        )
