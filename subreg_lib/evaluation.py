"""`sr.evaluate`: one row of scores for each image."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from torch import nn

from subreg_lib import parallel
from subreg_lib.attribution.dense import MapFunction, check_method, precision_for
from subreg_lib.attribution.explain import method_name
from subreg_lib.attribution.paths import THRESHOLD
from subreg_lib.attribution.regions import Fill, Regions
from subreg_lib.attribution.search import SEARCHES
from subreg_lib.batches import Batch, load_batches
from subreg_lib.checks import check_choice, check_range
from subreg_lib.data.images import UNLABELLED, ImageSet
from subreg_lib.models.heads import output_indices
from subreg_lib.models.loading import model_digest
from subreg_lib.models.runtime import Classifier, inference, own_random_state, resolve_precision
from subreg_lib.progress import progress
from subreg_lib.scoring import METRICS, Scorer
from subreg_lib.storage import digest, read_json, write_json

VERSION = 1  # raise when a stored row would come out differently
CPU_BATCH, GPU_BATCH = 10, 64


def _rows(net: Classifier, part: ImageSet, batch: Batch, scorer: Scorer, target: str) -> list[dict[str, Any]]:
    outputs = output_indices(net.model, part.classes, net.outputs(batch.images))
    labels = batch.labels.new_tensor([*outputs, UNLABELLED])[batch.labels]
    logits, groups = scorer(net, batch, labels if target == "true" else None)
    probability, predicted = logits.softmax(1).max(1)
    columns = {"label": labels, "predicted": predicted, "correct": predicted == labels, "probability": probability}
    basics = pd.DataFrame({"image": [r.name for r in part.records], **{k: v.tolist() for k, v in columns.items()}})
    return pd.concat([basics, *map(pd.DataFrame, groups)], axis=1).to_dict("records")


def _check_split(images: ImageSet, target: str) -> None:
    if not isinstance(images, ImageSet):
        raise ValueError(f"evaluate takes one split of a data set, such as data.test, not a {type(images).__name__}.")
    if not len(images):
        raise ValueError("This split has no images.")
    check_choice("target", target, ("predicted", "true"))
    if target == "true" and (bare := next((r.name for r in images.records if r.label == UNLABELLED), None)):
        raise ValueError(f"target='true' needs a label for every image, and {bare} has none.")


def evaluate(
    model: nn.Module,
    images: ImageSet,
    limit: int | None = None,
    *,
    method: str | MapFunction = "smdl",
    metrics: Sequence[str] | None = None,
    target: str = "predicted",
    regions: Regions = "grid",
    grid: int | None = None,
    fill: Fill = "black",
    threshold: float = THRESHOLD,
    early_stop: bool = False,
    lenient_pointing: bool = False,
    search: str = "exact",
    precision: str = "auto",
    chunk: int | None = None,
    cache: str | Path | None = None,
    shard: bool = False,
    workers: int | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Score a model's explanations on a split, or on `limit` images spread over its classes. See docs/api.md.

    `metrics=()` gives the predictions alone. With a `cache` folder, each finished batch is stored there and reused
    for the same weights, images and settings. With `shard`, every process of a torchrun job must make this call;
    each does a share and gets all the rows.
    """
    if metrics is None:
        metrics = ("overlap", "boxes") if early_stop else METRICS[:3]
    metrics = [metrics] if isinstance(metrics, str) else list(metrics)
    check_method(method, options)
    precision = precision_for(model, method, precision)
    for name in metrics:
        check_choice("metric group", name, METRICS)
    check_choice("search", search, SEARCHES)
    check_range("threshold", threshold, 0, 1)
    _check_split(images, target)
    if early_stop and (method != "smdl" or "faithfulness" in metrics):
        raise ValueError("early_stop=True is for the search, and leaves no whole curve for Insertion and Deletion.")
    if cache and (callable(method) or not isinstance(regions, str) or not isinstance(fill, str)):
        raise ValueError("cache= cannot tell when your own explainer, label map or fill has changed. Leave it out.")

    images = images.spread(limit)
    scorer = Scorer(method, metrics, regions, grid, fill, threshold, search, early_stop, lenient_pointing, options)
    resolved = resolve_precision(model, precision)
    searched = search + ", early stop" * early_stop
    settings = {name: value for name, value in vars(scorer).items() if name not in ("search", "early_stop")}
    folder = cache and Path(cache).expanduser() / digest(
        VERSION, model_digest(model), settings, target, searched, resolved
    )
    with inference(model, precision, chunk) as net, own_random_state(device=net.device):
        size = CPU_BATCH if net.device.type == "cpu" else GPU_BATCH
        parts: Sequence[ImageSet] = [images[start : start + size] for start in range(0, len(images), size)]
        parts = parallel.my_share(parts) if shard else parts
        files = [folder / f"{part.fingerprint()}.json" if folder else None for part in parts]
        done = [read_json(file) if file and file.exists() else None for file in files]
        todo = [i for i, rows in enumerate(done) if rows is None]
        batches = zip(todo, load_batches(net.model, [parts[i] for i in todo], workers), strict=True)
        for i, batch in progress(batches, f"evaluating {method_name(method) if metrics else 'accuracy'}", len(todo)):
            done[i] = _rows(net, parts[i], batch, scorer, target)
            if file := files[i]:
                write_json(file, done[i])

    frame = pd.DataFrame([row for rows in (parallel.collect(done) if shard else done) for row in rows or ()])
    if (bare := frame.label == UNLABELLED).any():
        frame = frame.assign(
            label=frame.label.astype("Int64").mask(bare), correct=frame.correct.astype("boolean").mask(bare)
        )
    return frame.assign(
        method=method_name(method) if metrics else "none",
        search=searched if method == "smdl" and metrics else "none",
        precision=resolved,
    )
