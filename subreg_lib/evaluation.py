"""`sr.evaluate`: one row of scores for each image."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path as FilePath
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from subreg_lib.attribution.cam import or_predicted
from subreg_lib.attribution.dense import MapFunction, check_method, dense_maps, precision_for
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
from subreg_lib.shapes import Images, LabelMaps, Labels, Logits, Maps
from subreg_lib.storage import digest, read_json, write_json

VERSION = 1  # raise when a stored row would come out differently
METRICS = ("overlap", "faithfulness", "boxes", "equivariance")
CPU_BATCH, GPU_BATCH = 10, 64
Row = dict[str, float]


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

    def _regions(self, net: Classifier, images: Images) -> LabelMaps | None:
        return label_maps(net.model, images, self.regions, self.grid) if self.method == "smdl" else None

    def _explain(
        self, net: Classifier, images: Images, targets: Labels, regions: LabelMaps | None, *, whole: bool
    ) -> tuple[Maps, list[Path]]:
        """Heat maps, and a search's paths. Unless `whole`, a search stops where overlap does, and has no maps."""
        if regions is None:
            return dense_maps(net, images, targets, self.method, **self.options)[0].cpu(), []
        views = Views(net, images, regions, self.fill)
        paths = greedy_search(views, targets, stop_at=None if whole else self.threshold, min_area=QUARTER)
        return torch.from_numpy(np.array([path.heatmap() for path in paths if whole])), paths

    def _trace(self, net: Classifier, images: Images, targets: Labels, maps: Maps, *, deletion: bool) -> list[Path]:
        """A dense map's curves, in as many steps as the search would have regions."""
        named = isinstance(self.regions, str)
        steps = (
            grid_side(images, self.grid) ** 2 if named else len(label_maps(net.model, images, self.regions)[0].unique())
        )
        return trace(Views(net, images, rank_pixels(maps, steps), self.fill), targets, deletion=deletion)

    def _equivariance(
        self, net: Classifier, batch: Batch, targets: Labels, regions: LabelMaps | None, maps: Maps
    ) -> list[Row]:
        rows: list[Row] = [{} for _ in maps]
        masks = torch.stack([box_mask(own, maps.shape[1:]) for own in batch.boxes])
        for name, transform in TRANSFORMS.items():
            with torch.autocast(net.device.type, enabled=False):
                moved, expected = transform(batch.images), transform(torch.stack([maps, masks], 1))
            cut = _flipped(regions) if name == "flip" else self._regions(net, moved)
            actual, _ = self._explain(net, moved, targets, cut, whole=True)
            for row, heatmap, (moved_map, moved_mask) in zip(rows, actual, expected, strict=True):
                row[f"{name}_correlation"] = correlation(heatmap, moved_map)
                row[f"{name}_base_ch"] = energy_inside(heatmap, moved_mask)
        return rows

    def __call__(self, net: Classifier, batch: Batch, targets: Labels | None) -> tuple[Logits, list[list[Row]]]:
        """The logits, and for each metric group a row for each image."""
        images, wanted = batch.images, set(self.metrics)
        if not wanted:
            return net.predict(images), []
        if (regions := self._regions(net, images)) is None:  # the explainer's own forward pass gives the logits
            maps, logits = dense_maps(net, images, targets, self.method, **self.options)
            maps, targets = maps.cpu(), or_predicted(targets, logits)
            curves = wanted & {"overlap", "faithfulness"}
            paths = self._trace(net, images, targets, maps, deletion="faithfulness" in wanted) if curves else []
        else:
            targets = or_predicted(targets, logits := net.predict(images))
            maps, paths = self._explain(net, images, targets, regions, whole=wanted != {"overlap"})

        groups = []
        if "overlap" in wanted:
            other_maps, others = self._explain(net, images.flip(-1), targets, _flipped(regions), whole=False)
            others = others or self._trace(net, images.flip(-1), targets, other_maps, deletion=False)
            groups.append([overlap_scores(a, b, self.threshold) for a, b in zip(paths, others, strict=True)])
        if "faithfulness" in wanted:
            groups.append([{"insertion": path.insertion(), "deletion": path.deletion()} for path in paths])
        if "boxes" in wanted:
            pairs = zip(maps, batch.boxes, strict=True)
            groups.append([box_scores(heatmap, own, lenient=self.lenient_pointing) for heatmap, own in pairs])
        if "equivariance" in wanted:
            groups.append(self._equivariance(net, batch, targets, regions, maps))
        return logits, groups


def _flipped(regions: LabelMaps | None) -> LabelMaps | None:
    """A label map is flipped with its image, so that both searches choose among the same regions."""
    return None if regions is None else regions.flip(-1)


def _rows(net: Classifier, part: ImageSet, scorer: _Scorer, target: str) -> list[dict[str, Any]]:
    batch = load_batch(net.model, part)
    labels = batch.labels.new_tensor(output_indices(net.model, part.classes, net.outputs(batch.images)))[batch.labels]
    logits, groups = scorer(net, batch, labels if target == "true" else None)
    probability, predicted = logits.softmax(1).max(1)
    columns = {"label": labels, "predicted": predicted, "correct": predicted == labels, "probability": probability}
    basics = pd.DataFrame({"image": [r.name for r in part.records], **{k: v.tolist() for k, v in columns.items()}})
    return pd.concat([basics, *map(pd.DataFrame, groups)], axis=1).to_dict("records")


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
    precision = precision_for(model, method, precision)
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
