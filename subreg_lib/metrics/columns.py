"""The metric columns of one batch, from as few explanations as they need."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from subreg_lib.attribution.dense import correlations
from subreg_lib.attribution.explainer import Attribution, Explainer
from subreg_lib.attribution.paths import SearchPath, rank_pixels, rank_regions, trace
from subreg_lib.attribution.regions import grid_side
from subreg_lib.attribution.search import Search, greedy_search
from subreg_lib.attribution.views import Views
from subreg_lib.batches import Batch
from subreg_lib.metrics import overlap
from subreg_lib.metrics.boxes import box_mask, box_scores, energy_inside
from subreg_lib.models.runtime import Classifier
from subreg_lib.shapes import Images, Labels, Logits
from subreg_lib.transforms import FLIP, PAPER_B, Transform

GROUPS = ("overlap", "faithfulness", "boxes", "equivariance")
type Columns = dict[str, Sequence[Any]]  # a value for each image


@dataclass(frozen=True)
class Metrics:
    """What to measure. One explanation of each image serves all the groups."""

    groups: tuple[str, ...]
    transforms: tuple[Transform, ...] | None  # None is paper A's flip, with that paper's columns only
    lenient_pointing: bool
    by_region: bool  # a dense map's curves uncover the search's regions, not groups of pixels

    def __call__(
        self, net: Classifier, explainer: Explainer, batch: Batch, targets: Labels | None
    ) -> tuple[Logits, Columns]:
        if not self.groups:
            return net.predict(batch.images), {}
        if explainer.searches and self.groups == ("overlap",):  # which needs no heat map
            logits = net.predict(batch.images)
            targets = logits.argmax(1) if targets is None else targets
            regions = explainer.search.cut(net.model, batch.images)
            found = Attribution(torch.empty(0), targets, logits, regions, [])
            found = found._replace(paths=_first_picks(net, explainer, batch.images, found))
        else:
            found = explainer(net, batch.images, targets)
        if not explainer.searches and {"overlap", "faithfulness"} & set(self.groups):
            found = found._replace(
                paths=self._trace(net, explainer.search, batch.images, found, "faithfulness" in self.groups)
            )

        columns: Columns = {}
        if "overlap" in self.groups:
            columns |= self._overlap(net, explainer, batch.images, found)
        if "faithfulness" in self.groups:
            columns["insertion"] = [path.insertion() for path in found.paths]
            columns["deletion"] = [path.deletion() for path in found.paths]
        if "boxes" in self.groups:
            rows = [
                box_scores(*both, lenient=self.lenient_pointing) for both in zip(found.maps, batch.boxes, strict=True)
            ]
            columns |= {name: [row[name] for row in rows] for name in rows[0]}
        if "equivariance" in self.groups:
            for transform in (*PAPER_B, *(t for t in self.transforms or () if t.name not in {b.name for b in PAPER_B})):
                columns |= _equivariance(net, explainer, batch, found, transform)
        return net.predict(batch.images) if found.logits is None else found.logits, columns

    def _overlap(self, net: Classifier, explainer: Explainer, images: Images, found: Attribution) -> Columns:
        threshold, quarters = explainer.search.threshold, not explainer.search.early_stop
        columns: Columns = {}
        searched = [found.paths]
        for transform in self.transforms or (FLIP,):
            name, both = transform.name, self._paths_in_one_frame(net, explainer, images, found, transform)
            searched.append(both[1])
            selected = [[overlap.selection(path, threshold) for path in paths] for paths in both]
            first = [list(map(overlap.first_quarter, paths)) for paths in both] if quarters else []
            own = {"iou": list(map(overlap.iou, *selected, strict=True))}
            own |= {"quarter_iou": list(map(overlap.iou, *first, strict=True))} if quarters else {}
            if name == "flip":  # paper A's columns
                columns |= {"flip_iou": own["iou"], "stability": list(map(overlap.stability, *selected, strict=True))}
                columns |= {"quarter_iou": own["quarter_iou"]} if quarters else {}
            if self.transforms:
                own["chance_iou"] = overlap.chance_iou(*first or selected)
                columns |= {f"{name}_{kind}": values for kind, values in own.items()}
            if self.transforms and explainer.searches:
                columns |= {"order": _orders(both[0], found), f"{name}_order": _orders(both[1], found)}
        for kind in own if self.transforms else ():
            columns[f"mean_{kind}"] = np.mean([columns[f"{t.name}_{kind}"] for t in self.transforms or ()], 0).tolist()
        # A copy that never reaches the threshold selects everything too.
        reached = [[path.reaches(threshold) for path in paths] for paths in searched]
        columns["unreached"] = (1.0 - np.all(reached, 0)).tolist()
        columns["area"] = [float(path.area[path.stop(threshold)]) for path in found.paths]
        return columns

    def _trace(
        self, net: Classifier, search: Search, images: Images, found: Attribution, deletion: bool
    ) -> list[SearchPath]:
        """A dense map's curves, in as many steps as the search would have regions."""
        if self.by_region:
            ranked = rank_regions(found.maps, search.cut(net.model, images))
        elif isinstance(search.regions, str):
            ranked = rank_pixels(found.maps, grid_side(images, search.grid) ** 2)
        else:
            ranked = rank_pixels(found.maps, len(search.cut(net.model, images)[0].unique()))
        return trace(Views(net, images, found.targets, ranked, search.fill), deletion=deletion)

    def _paths_in_one_frame(
        self, net: Classifier, explainer: Explainer, images: Images, found: Attribution, transform: Transform
    ) -> tuple[list[SearchPath], list[SearchPath]]:
        """The paths of the images and of their transformed copies, drawn so that their masks compare pixel by pixel."""
        if explainer.searches:  # both choose among the same regions, drawn on the unmoved image
            return found.paths, _first_picks(net, explainer, images, found, transform)
        moved = transform(images)  # each dense map has regions of its own, so the original's are moved
        regions = transform.labels(torch.from_numpy(np.array([path.regions for path in found.paths]))).numpy()
        paths = [replace(path, regions=own) for path, own in zip(found.paths, regions, strict=True)]
        return paths, self._trace(net, explainer.search, moved, explainer(net, moved, found.targets), deletion=False)


def _first_picks(
    net: Classifier, explainer: Explainer, images: Images, found: Attribution, transform: Transform | None = None
) -> list[SearchPath]:
    """A search that goes only as far as the overlaps need."""
    assert found.regions is not None
    views = Views(net, images, found.targets, found.regions, explainer.search.fill, transform)
    min_area = 0 if explainer.search.early_stop else overlap.QUARTER
    return greedy_search(views, replace(explainer.search, early_stop=True), min_area=min_area, deletion=False)


def _orders(paths: list[SearchPath], found: Attribution) -> list[str]:
    """Region ids as text, which a CSV file keeps."""
    assert found.regions is not None
    each = zip(paths, found.regions, strict=True)
    return [" ".join(map(str, regions.unique().cpu().numpy()[path.order])) for path, regions in each]


def _equivariance(
    net: Classifier, explainer: Explainer, batch: Batch, found: Attribution, transform: Transform
) -> Columns:
    """The map of the transformed image against the transformed map."""
    # A flipped label map is as good as the image's own. Under any other transform the image is cut afresh.
    regions = transform.labels(found.regions) if transform is FLIP and found.regions is not None else None
    maps = explainer(net, transform(batch.images), found.targets, regions).maps
    masks = transform.heat(torch.stack([box_mask(own, maps.shape[1:]) for own in batch.boxes]))
    r = correlations(maps, transform.heat(found.maps))
    return {
        f"{transform.name}_correlation": r.diagonal().tolist(),
        f"{transform.name}_chance_correlation": r.clone().fill_diagonal_(torch.nan).nanmean(1).tolist(),
        f"{transform.name}_base_ch": list(map(energy_inside, maps, masks, strict=True)),
    }
