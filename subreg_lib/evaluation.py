"""`sr.evaluate`: one row of metrics for each image."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import nn

from subreg_lib import parallel
from subreg_lib.attribution.dense import MapFunction
from subreg_lib.attribution.explainer import SEARCH, Explainer
from subreg_lib.batches import Batch, load_batches
from subreg_lib.checks import check_choice
from subreg_lib.config import Config
from subreg_lib.data.images import UNLABELLED, ImageSet
from subreg_lib.keys import key
from subreg_lib.metrics.columns import GROUPS, Metrics
from subreg_lib.models.heads import class_ids, output_indices
from subreg_lib.models.loading import probe
from subreg_lib.models.preprocessing import preprocessing_of
from subreg_lib.models.runtime import Classifier, inference, own_random_state, placement, resolve_precision, unwrap
from subreg_lib.progress import progress
from subreg_lib.storage import home, read_json, remove_scratch, write_json
from subreg_lib.transforms import Transforms, as_transforms

VERSION = 6  # raise when a stored row would come out differently
CPU_BATCH, GPU_BATCH = 10, 64
type Rows = list[dict[str, Any]]


def evaluate(
    model: nn.Module,
    images: ImageSet,
    limit: int | None = None,
    *,
    method: str | MapFunction = SEARCH,
    metrics: Sequence[str] | None = None,
    transforms: Transforms | None = None,
    target: str = "predicted",
    lenient_pointing: bool = False,
    by_region: bool = False,
    config: Config | None = None,
    chunk: int | None = None,
    cache: bool | str | Path | None = True,
    shard: bool = False,
    workers: int | None = None,
    **settings: Any,
) -> pd.DataFrame:
    """Measure a model's explanations on a split, or on `limit` images spread over its classes. See docs/api.md.

        rows = evaluate(model, data.test, 100, transforms=["flip", "zoom"])

    `settings` are those of `explain`, and `metrics=()` gives the predictions alone. Each finished batch is stored, and
    reused for the same model, images and settings. With `shard`, every process of a torchrun job must make this
    call; each does a share and gets all the rows.
    """
    explainer = Explainer.of(model, method, config, **settings)
    model, config = unwrap(model), config or Config()
    moves = None if transforms is None else as_transforms(transforms)
    measured = Metrics(_groups(metrics, explainer), moves, lenient_pointing, by_region)
    _check_split(images, target)
    images, precision = images.spread(limit), resolve_precision(model, explainer.precision)
    parts: Sequence[ImageSet] = images.parts(CPU_BATCH if placement(model)[0].type == "cpu" else GPU_BATCH)
    parts = parallel.my_share(parts) if shard else parts

    # Predictions alone do not depend on the explainer.
    store = _Store(cache, model, (explainer, measured, target) if measured.groups else None, precision)
    done = {i: rows for i, part in enumerate(parts) if (rows := store.read(part)) is not None}
    if todo := {i: part for i, part in enumerate(parts) if i not in done}:
        workers = config.workers if workers is None else workers
        work = partial(_measure, todo, store, explainer, measured, target, chunk, workers)
        for share in parallel.spawn(work, model, min(config.processes, len(todo))):
            done |= share
    batches = [done[i] for i in range(len(parts))]

    frame = pd.DataFrame([row for rows in (parallel.collect(batches) if shard else batches) for row in rows])
    if (bare := frame.label == UNLABELLED).any():
        frame["label"], frame["correct"] = (
            frame.label.astype("Int64").mask(bare),
            frame.correct.astype("boolean").mask(bare),
        )
    search = str(explainer.search) if method == SEARCH and measured.groups else "none"
    return frame.assign(method=explainer.name if measured.groups else "none", search=search, precision=precision)


def _groups(metrics: Sequence[str] | None, explainer: Explainer) -> tuple[str, ...]:
    early_stop = explainer.search.early_stop
    if metrics is None:
        return ("overlap", "boxes") if early_stop else GROUPS[:3]
    metrics = [metrics] if isinstance(metrics, str) else metrics
    for name in metrics:
        check_choice("metric group", name, GROUPS)
    if early_stop and "faithfulness" in metrics:
        raise ValueError("early_stop=True leaves no whole curve for Insertion and Deletion.")
    return tuple(name for name in GROUPS if name in metrics)


def _check_split(images: ImageSet, target: str) -> None:
    if not isinstance(images, ImageSet):
        raise ValueError(f"evaluate takes one split of a data set, such as data.test, not a {type(images).__name__}.")
    if not len(images):
        raise ValueError("This split has no images.")
    check_choice("target", target, ("predicted", "true"))
    if target == "true" and (bare := next((r.name for r in images.records if r.label == UNLABELLED), None)):
        raise ValueError(f"target='true' needs a label for every image, and {bare} has none.")


class _Store:
    """Finished batches, filed under the model and settings. Each has the logits of a fixed pattern beside it, which
    expose a model that has changed in a way that no key can see."""

    def __init__(self, cache: bool | str | Path | None, model: nn.Module, *settings: Any) -> None:
        self.folder, self.asked_for = None, cache is not True
        if cache:
            root = home() / "cache" / "scores" if cache is True else Path(cache).expanduser()
            self.folder = root / key(VERSION, model, preprocessing_of(model), class_ids(model), settings)
            self.behaviour = probe(model)
            remove_scratch(self.folder)

    def read(self, part: ImageSet) -> Rows | None:
        with suppress(OSError, ValueError):  # not there, or damaged
            if self.folder:
                stored = read_json(self.folder / f"{part.fingerprint()}.json")
                if torch.allclose(torch.tensor(stored["probe"]), self.behaviour.float(), 1e-3, 1e-3):
                    return stored["rows"]
        return None

    def write(self, part: ImageSet, rows: Rows) -> None:
        # A default folder that cannot be written to must not cost the user their results.
        with suppress(*() if self.asked_for else (OSError,)):
            if self.folder:
                write_json(self.folder / f"{part.fingerprint()}.json", {"probe": self.behaviour.tolist(), "rows": rows})


def _measure(
    todo: dict[int, ImageSet],
    store: _Store,
    explainer: Explainer,
    measured: Metrics,
    target: str,
    chunk: int | None,
    workers: int | None,
    model: nn.Module,
) -> dict[int, Rows]:
    """The rows of these parts, or in a spawned process of its share of them."""
    mine, done = parallel.my_share(list(todo)) if parallel.spawned() else list(todo), {}
    with inference(model, explainer.precision, chunk) as net, own_random_state(device=net.device):
        batches = zip(mine, load_batches(net.model, [todo[i] for i in mine], workers), strict=True)
        for i, batch in progress(batches, f"evaluating {explainer.name if measured.groups else 'accuracy'}", len(mine)):
            done[i] = _rows(net, todo[i], batch, explainer, measured, target)
            store.write(todo[i], done[i])
    return done


def _rows(net: Classifier, part: ImageSet, batch: Batch, explainer: Explainer, measured: Metrics, target: str) -> Rows:
    outputs = output_indices(net.model, part.classes, net.outputs(batch.images))
    labels = batch.labels.new_tensor([*outputs, UNLABELLED])[batch.labels]
    logits, columns = measured(net, explainer, batch, labels if target == "true" else None)
    probability, predicted = net.probabilities(logits).amax(1), logits.argmax(1)
    basics = {"label": labels, "predicted": predicted, "correct": predicted == labels, "probability": probability}
    names = [record.name for record in part.records]
    return pd.DataFrame({"image": names, **{k: v.tolist() for k, v in basics.items()}, **columns}).to_dict("records")
