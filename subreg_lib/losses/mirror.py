"""Mirror consistency: a partly hidden image and its mirror should get the same logits."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from subreg_lib.attribution.dense import dense_maps
from subreg_lib.attribution.paths import SELECTED
from subreg_lib.attribution.regions import hidden_pixel, renumber
from subreg_lib.attribution.scores import consistency, margin
from subreg_lib.attribution.search import Search
from subreg_lib.attribution.views import Views, hide
from subreg_lib.checks import check_range
from subreg_lib.losses.base import Regulariser, Seeds, Terms, generators, takes_batch
from subreg_lib.models.runtime import Classifier, inference, unwrap
from subreg_lib.shapes import Images, Keep, LabelMaps, Labels

SURE = 0.8  # the starting model anchors an image only if it gives the label this much, which a new head does not


def _power(logits: Tensor) -> Tensor:
    """Each image's mean square, over all else, once the shift that a softmax ignores is taken out."""
    return logits.var(-1, correction=0).flatten(0, -2).mean(0)


def draw_views(saliency: Tensor, shown: int, generator: torch.Generator) -> Keep:
    """(view, region): `shown` views of a few salient regions, one that hides some, and the whole image."""
    count, few = len(saliency), max(1, round(SELECTED * len(saliency)))
    rank = saliency.argsort(descending=True, stable=True).argsort() + 1
    # A race of exponentials draws regions without replacement, each with a chance that goes as 1 / rank^2.
    place = (rank**2 * torch.empty(shown + 1, count).exponential_(generator=generator)).argsort(1).argsort(1)
    keep = place[:-1] <= torch.randint(few, (shown, 1), generator=generator)
    rest = place[-1:] > torch.randint(2 * few, (1, 1), generator=generator)
    return torch.cat([keep, rest, torch.ones_like(rest)])


class MirrorConsistencyLoss(Regulariser):
    """Equal logits for a view and its mirror, on views like those of a search's first steps. No search is run.

        penalty = mean (z - z')^2 / mean z^2, for the centred logits z of a view and z' of its mirror

    Give `start`, the trained model that you begin with: staying near a frozen copy of it is what keeps the accuracy.
    Weight 0 leaves only the cross-entropy on the views, which is the masked control.
    """

    name, version, transforms = "mirror", 3, ("flip",)

    def __init__(
        self,
        *,
        start: nn.Module | None = None,
        weight: float = 10.0,
        anchor: float = 5.0,
        views: int = 2,  # of a few regions, for each image
        search: Search | str = "exact",  # for its regions and hidden pixel
        precision: str = "auto",  # of the passes that need no gradient
        **search_fields: Any,
    ) -> None:
        super().__init__()
        check_range("weight", weight, 0)
        check_range("anchor", anchor, 0)
        check_range("views", views, 1)
        self.weight, self.anchor, self.views = weight, anchor, views
        self.search, self.precision = Search.of(search, **search_fields), precision
        anchored = weight and anchor and start is not None
        self.teacher = copy.deepcopy(unwrap(start)).requires_grad_(False) if anchored else None  # type: ignore[arg-type]

    def _saliency(self, model: nn.Module, images: Images, labels: Labels, regions: LabelMaps) -> Tensor:
        """(image, region): by Grad-ECLIP, for one pass, or where that cannot run, by showing each region alone."""
        with inference(model, self.precision) as net:
            if net.stock:
                maps = dense_maps(net, images, labels, "grad_eclip")[0].flatten(1)
                means = maps.new_zeros(len(maps), int(regions.max()) + 1)
                return means.scatter_reduce(1, regions.flatten(1), maps, "mean", include_self=False)
            views = Views(net, images, labels, regions, self.search.fill)
            image, region = views.pixels.nonzero().T
            alone = views.logits(image, F.one_hot(region, views.pixels.shape[1]).bool())
            return views.table().index_put((image, region), margin(alone, labels[image]))

    @takes_batch
    def terms(self, model: nn.Module, images: Images, labels: Labels, seeds: Seeds = None) -> Terms:
        net = Classifier(model)
        regions = renumber(self.search.cut(net.model, images))
        counts = regions.amax((1, 2)) + 1
        saliency = self._saliency(model, images, labels, regions).cpu()
        keep = torch.ones(self.views + 2, *saliency.shape, dtype=torch.bool)
        for i, (count, generator) in enumerate(zip(counts.tolist(), generators(seeds, len(images)), strict=True)):
            keep[:, i, :count] = draw_views(saliency[i, :count], self.views, generator)
        keep, fill = keep.to(images.device), hidden_pixel(net.model, images, self.search.fill)
        masked = torch.cat([hide(images, regions, view, fill) for view in keep])
        logits = net.with_mirrors(masked).unflatten(1, keep.shape[:2])  # (2, view, image, class)
        shown, rest, whole = logits[:, :-2], logits[:, -2], logits[:, -1]

        terms = {
            # Relative to the logits' size, since shrinking them all would lower a plain difference.
            self.name: (_power(logits[0] - logits[1]) / (_power(logits) + 1e-6)).mean(),
            "masked_cross_entropy": F.cross_entropy(shown.flatten(0, 2), labels.repeat(2 * self.views)),
            "cross_entropy": F.cross_entropy(whole.flatten(0, 1), labels.repeat(2)),
        }
        if self.weight:  # Learning from scraps would otherwise raise Deletion.
            enough = (~keep[-2]).sum(1) >= (SELECTED * counts).round()
            terms["deletion"] = (consistency(rest.flatten(0, 1), labels.repeat(2)) * enough.repeat(2)).mean()
        if self.teacher is not None:
            with inference(self.teacher.to(images.device), self.precision) as teacher:
                target = teacher.with_mirrors(images).mean(0, keepdim=True)
            drift = _power(whole - target) / (_power(target) + 1e-6)
            terms["anchor"] = self.anchor * (drift * (consistency(target[0], labels) > SURE)).mean()
        return terms

    def combine(self, terms: Terms) -> Tensor:
        # Without the masked cross-entropy, the penalty is met by ignoring every masked view.
        others = sum(term for name, term in terms.items() if name not in (self.name, "cross_entropy"))
        return self.weight * terms[self.name] + others
