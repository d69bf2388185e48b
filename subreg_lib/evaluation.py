"""`sr.evaluate`: one row of scores for each image."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path as FilePath
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor, nn

from subreg_lib.attribution.dense import MapFunction, check_method, dense_maps
from subreg_lib.attribution.explain import method_name
from subreg_lib.attribution.paths import THRESHOLD, Path, rank_pixels, trace
from subreg_lib.attribution.regions import Fill, Regions, grid_side, label_maps
from subreg_lib.attribution.search import SEARCHES, greedy_search
from subreg_lib.attribution.views import Views
from subreg_lib.checks import check_choice, check_range
from subreg_lib.data.images import ImageSet
from subreg_lib.metrics.boxes import box_mask, box_scores, energy_inside
from subreg_lib.metrics.equivariance import TRANSFORMS, correlation
from subreg_lib.metrics.overlap import QUARTER, overlap_scores
from subreg_lib.models.heads import output_indices
from subreg_lib.models.loading import model_digest
from subreg_lib.models.preprocessing import preprocessing_of
from subreg_lib.models.runtime import Classifier, inference, own_random_state, placement, resolve_precision
from subreg_lib.progress import progress
from subreg_lib.shapes import Images, LabelMaps, Labels, Maps
from subreg_lib.storage import digest, read_json, write_json

VERSION = 1  # raise when a stored row would come out differently
METRICS = ("overlap", "faithfulness", "boxes", "equivariance")
CPU_BATCH, GPU_BATCH = 10, 64


class Batch(NamedTuple):
    images: Images
    labels: Labels
    boxes: Sequence[Tensor]


def load_batch(model: nn.Module, part: ImageSet) -> Batch:
    """A few images as this model takes them, on its device."""
    preprocessing, device = preprocessing_of(model), placement(model)[0]
    inputs, boxes = zip(*(preprocessing.for_evaluation(picture, own) for picture, _, own in part), strict=True)
    return Batch(torch.stack(inputs).to(device), torch.tensor([r.label for r in part.records], device=device), boxes)


@dataclass(frozen=True)
class _Scorer:
    """Scores a batch. One explanation of each image serves all the metrics."""

    method: str | MapFunction
    metrics: Sequence[str]
    regions: Regions
    grid: int | None
    fill: Fill
    threshold: float
    lenient_pointing: bool
    options: dict[str, Any]

    def _explain(
        self, net: Classifier, images: Images, targets: Labels, regions: LabelMaps | None
    ) -> tuple[Maps, list[Path]]:
        """Heat maps, and the paths if they come free with them."""
        if regions is None:
            return dense_maps(net, images, targets, self.method, **self.options)[0].cpu(), []
        paths = greedy_search(Views(net, images, regions, self.fill), targets)
        return torch.stack([torch.from_numpy(path.heatmap()) for path in paths]), paths

    def _regions(self, net: Classifier, images: Images) -> LabelMaps | None:
        return label_maps(net.model, images, self.regions, self.grid) if self.method == "smdl" else None

    def _trace(self, net: Classifier, images: Images, targets: Labels, maps: Maps, deletion: bool) -> list[Path]:
        """A dense map's curves, in as many steps as the search would have regions."""
        named = isinstance(self.regions, str)
        steps = grid_side(images, self.grid) ** 2 if named else len(torch.as_tensor(self.regions).unique())
        return trace(Views(net, images, rank_pixels(maps, steps), self.fill), targets, deletion=deletion)

    def _until_selected(
        self, net: Classifier, images: Images, targets: Labels, regions: LabelMaps | None
    ) -> list[Path]:
        """Paths that go as far as the overlap metrics read."""
        if regions is None:
            return self._trace(net, images, targets, self._explain(net, images, targets, None)[0], deletion=False)
        return greedy_search(Views(net, images, regions, self.fill), targets, stop_at=self.threshold, min_area=QUARTER)

    def __call__(
        self, net: Classifier, images: Images, targets: Labels, boxes: Sequence[Tensor]
    ) -> list[dict[str, float]]:
        rows: list[dict[str, float]] = [{} for _ in images]
        regions = self._regions(net, images)
        paths: list[Path] = []
        if set(self.metrics) - {"overlap"}:
            maps, paths = self._explain(net, images, targets, regions)
            if not paths and {"faithfulness", "overlap"} & set(self.metrics):
                paths = self._trace(net, images, targets, maps, "faithfulness" in self.metrics)
        if "overlap" in self.metrics:
            paths = paths or self._until_selected(net, images, targets, regions)
            # The label map is flipped with the image, so that the two searches choose among the same regions.
            mirrored = self._until_selected(
                net, images.flip(-1), targets, None if regions is None else regions.flip(-1)
            )
            for row, path, other in zip(rows, paths, mirrored, strict=True):
                row |= overlap_scores(path, other, self.threshold)
        if "faithfulness" in self.metrics:
            for row, path in zip(rows, paths, strict=True):
                row |= {"insertion": path.insertion(), "deletion": path.deletion()}
        if "boxes" in self.metrics:
            for row, heatmap, own in zip(rows, maps, boxes, strict=True):
                row |= box_scores(heatmap, own, lenient=self.lenient_pointing)
        if "equivariance" in self.metrics:
            masks = torch.stack([box_mask(own, images.shape[-2:]) for own in boxes])
            for name, transform in TRANSFORMS.items():
                with torch.autocast(net.device.type, enabled=False):
                    moved, expected = transform(images), transform(torch.stack([maps, masks], 1))
                flipped = regions.flip(-1) if regions is not None and name == "flip" else self._regions(net, moved)
                actual, _ = self._explain(net, moved, targets, flipped)
                for row, heatmap, (moved_map, moved_mask) in zip(rows, actual, expected, strict=True):
                    row[f"{name}_correlation"] = correlation(heatmap, moved_map)
                    row[f"{name}_base_ch"] = energy_inside(heatmap, moved_mask)
        return rows


def _rows(net: Classifier, part: ImageSet, scorer: _Scorer, target: str) -> list[dict[str, Any]]:
    images, _, boxes = load_batch(net.model, part)
    logits = net.predict(images)
    outputs = output_indices(net.model, part.classes, logits.shape[1])
    labels = [outputs[record.label] for record in part.records]
    probability, predicted = logits.softmax(1).max(1)
    targets = predicted if target == "predicted" else predicted.new_tensor(labels)
    scores = scorer(net, images, targets, boxes) if scorer.metrics else [{}] * len(part)
    return [
        {"image": record.name, "label": label, "predicted": guess, "correct": guess == label, "probability": p, **row}
        for record, label, guess, p, row in zip(
            part.records, labels, predicted.tolist(), probability.tolist(), scores, strict=True
        )
    ]


def evaluate(
    model: nn.Module,
    images: ImageSet,
    limit: int | None = None,
    *,
    method: str | MapFunction = "smdl",
    metrics: Sequence[str] = METRICS[:3],
    target: str = "predicted",
    regions: Regions = "grid",
    grid: int | None = None,
    fill: Fill = "black",
    threshold: float = THRESHOLD,
    lenient_pointing: bool = False,
    search: str = "exact",
    precision: str = "auto",
    chunk: int | None = None,
    cache: str | FilePath | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Score a model's explanations on a split, or on `limit` images spread over its classes. See docs/api.md.

    `metrics=()` gives the predictions alone. With a `cache` folder, each finished batch is stored there and reused
    for the same weights, images and settings.
    """
    metrics = [metrics] if isinstance(metrics, str) else list(metrics)
    check_method(method, options)
    for name in metrics:
        check_choice("metric group", name, METRICS)
    check_choice("target", target, ("predicted", "true"))
    check_choice("search", search, SEARCHES)
    check_range("threshold", threshold, 0, 1)
    if not isinstance(images, ImageSet):
        raise ValueError(f"evaluate takes one split of a data set, such as data.test, not a {type(images).__name__}.")
    if not len(images):
        raise ValueError("This split has no images.")
    if cache and (callable(method) or not isinstance(regions, str) or not isinstance(fill, str)):
        raise ValueError("cache= cannot tell when your own explainer, label map or fill has changed. Leave it out.")

    images = images.spread(limit)
    scorer = _Scorer(method, metrics, regions, grid, fill, threshold, lenient_pointing, options)
    resolved = resolve_precision(model, precision)
    key = digest(VERSION, model_digest(model), vars(scorer), target, search, resolved) if cache else ""
    rows: list[dict[str, Any]] = []
    with inference(model, precision, chunk) as net, own_random_state(device=net.device):
        size = CPU_BATCH if net.device.type == "cpu" else GPU_BATCH
        starts = range(0, len(images), size)
        for start in progress(starts, f"evaluating {method_name(method) if metrics else 'accuracy'}", len(starts)):
            part = images[start : start + size]
            stored = FilePath(cache) / key / f"{part.fingerprint()}.json" if cache else None
            if stored and stored.exists():
                rows += read_json(stored)
                continue
            rows += (fresh := _rows(net, part, scorer, target))
            if stored:
                write_json(stored, fresh)
    searched = search if method == "smdl" and metrics else "none"
    return pd.DataFrame(rows).assign(
        method=method_name(method) if metrics else "none", search=searched, precision=resolved
    )
