"""The metrics of one batch, from as few explanations as they need."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from subreg_lib.attribution.cam import or_predicted
from subreg_lib.attribution.dense import MapFunction, dense_maps
from subreg_lib.attribution.paths import Path, rank_pixels, trace
from subreg_lib.attribution.regions import Fill, Regions, grid_side, label_maps
from subreg_lib.attribution.search import greedy_search
from subreg_lib.attribution.views import Views
from subreg_lib.batches import Batch
from subreg_lib.metrics.boxes import box_mask, box_scores, energy_inside
from subreg_lib.metrics.equivariance import TRANSFORMS, correlation
from subreg_lib.metrics.overlap import QUARTER, overlap_scores
from subreg_lib.models.runtime import Classifier
from subreg_lib.shapes import Images, LabelMaps, Labels, Logits, Maps

METRICS = ("overlap", "faithfulness", "boxes", "equivariance")
Row = dict[str, float]


@dataclass(frozen=True)
class Scorer:
    """Scores a batch. One explanation of each image serves all the metrics."""

    method: str | MapFunction
    metrics: Sequence[str]
    regions: Regions
    grid: int | None
    fill: Fill
    threshold: float
    search: str
    early_stop: bool
    lenient_pointing: bool
    options: dict[str, Any]

    def _regions(self, net: Classifier, images: Images) -> LabelMaps | None:
        return label_maps(net.model, images, self.regions, self.grid) if self.method == "smdl" else None

    def _explain(
        self, net: Classifier, images: Images, targets: Labels, regions: LabelMaps | None, *, whole: bool
    ) -> tuple[Maps, list[Path]]:
        """Heat maps, and a search's paths. Unless `whole`, a search stops early and maps its selection."""
        if regions is None:
            return dense_maps(net, images, targets, self.method, **self.options)[0].cpu(), []
        views = Views(net, images, regions, self.fill)
        stop_at = None if whole and not self.early_stop else self.threshold
        paths = greedy_search(
            views, targets, search=self.search, stop_at=stop_at, min_area=0 if self.early_stop else QUARTER
        )
        maps = [path.heatmap() if stop_at is None else path.mask(path.stop(stop_at)) for path in paths]
        return torch.from_numpy(np.array(maps, np.float32)), paths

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
            pairs = zip(paths, others, strict=True)
            groups.append([overlap_scores(a, b, self.threshold, quarter=not self.early_stop) for a, b in pairs])
        if "faithfulness" in wanted:
            groups.append([{"insertion": path.insertion(), "deletion": path.deletion()} for path in paths])
        if "boxes" in wanted:
            # A selection is flat, so it points with its first pick, as the whole order's heat map does.
            peaks = [torch.from_numpy(path.mask(1)) for path in paths] if self.early_stop else list(maps)
            groups.append(
                [
                    box_scores(*each, lenient=self.lenient_pointing)
                    for each in zip(maps, batch.boxes, peaks, strict=True)
                ]
            )
        if "equivariance" in wanted:
            groups.append(self._equivariance(net, batch, targets, regions, maps))
        return logits, groups


def _flipped(regions: LabelMaps | None) -> LabelMaps | None:
    """A label map is flipped with its image, so that both searches choose among the same regions."""
    return None if regions is None else regions.flip(-1)
