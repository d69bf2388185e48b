"""Consistency: a partly hidden image and its transformed copy should get the same logits."""

import copy
import math
from typing import Any, ClassVar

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
from subreg_lib.metrics.overlap import QUARTER
from subreg_lib.models.runtime import Classifier, inference, unwrap
from subreg_lib.shapes import Images, Keep, LabelMaps, Labels
from subreg_lib.transforms import Transform, Transforms, as_transforms

MAX_SHIFT, MAX_LOG_ZOOM = 0.075, 0.225  # about one and a half times the moves that `evaluate` makes
SURE = 0.8  # the starting model anchors an image only if it gives the label this much, which a new head does not
FLOOR = 0.25  # the power of two logits that are 1 apart; without it, an undecided view would divide by nearly 0


def power(logits: Tensor) -> Tensor:
    """Each image's mean square, over all else, once the shift that a softmax ignores is taken out."""
    return logits.var(-1, correction=0).flatten(0, -2).mean(0)


def draw_views(saliency: Tensor, shown: int, generator: torch.Generator, share: float = SELECTED) -> Keep:
    """(view, region): `shown` views of up to `share` of the regions, one that hides some, and the whole image."""
    count = len(saliency)
    most, few = (max(1, round(part * count)) for part in (share, SELECTED))
    rank = saliency.argsort(descending=True, stable=True).argsort() + 1
    # A race of exponentials draws regions without replacement, each with a chance that goes as 1 / rank^2.
    place = (rank**2 * torch.empty(shown + 1, count).exponential_(generator=generator)).argsort(1).argsort(1)
    keep = place[:-1] <= torch.randint(most, (shown, 1), generator=generator)
    rest = place[-1:] > torch.randint(2 * few, (1, 1), generator=generator)
    return torch.cat([keep, rest, torch.ones_like(rest)])


class ConsistencyLoss(Regulariser):
    """Equal logits for a view and its transformed copy, on views like those of a search's first steps.

        loss    = weight * penalty + anchor * drift + cross-entropy of the views that show a few regions
        penalty = mean over views of  mean (z - z')^2 / (var z + 1/4)
        drift   = mean over views of  var (z - sharpen * t) / var (sharpen * t)

    z and z' are the logits of a view and of its copy, t those that `start` gives the whole image, and the inner means
    and variances run over the classes and both copies. No search is run. Give `start`, the trained model that you
    begin with: staying near a frozen copy of it is what keeps the accuracy and the confidence.

        loss = ConsistencyLoss(start=baseline, transforms=["shift", Transform("upside_down", lambda x: x.flip(-2))])

    The names "shift" and "zoom" move each image by a random amount. Any other transform is applied as it is, to half
    of the images. Weight 0 leaves only the cross-entropies, which is the augmented control.
    """

    name = "consistency"
    share: ClassVar[float] = QUARTER  # the most that a view of a few regions shows
    # Which views. One that is left free meets the penalty by giving one class whatever it shows, which ruins Insertion.
    anchored: ClassVar[slice] = slice(None)

    def __init__(
        self,
        *,
        start: nn.Module | None = None,
        transforms: Transforms | str | Transform = ("flip", "shift", "zoom"),
        weight: float = 50.0,
        anchor: float = 20.0,
        sharpen: float = 1.75,
        deletion: float = 0.0,  # weighs the label's probability in the view that hides regions
        views: int = 1,  # of a few regions, for each image
        search: Search | str = "exact",  # for its regions and hidden pixel
        precision: str = "auto",  # of the passes that need no gradient
        **search_fields: Any,
    ) -> None:
        super().__init__()
        for name, value in {"weight": weight, "anchor": anchor, "deletion": deletion}.items():
            check_range(name, value, 0)
        check_range("sharpen", sharpen, 1)
        check_range("views", views, 1)
        self.transforms = as_transforms(transforms)
        given = [transforms] if isinstance(transforms, str | Transform) else transforms
        self.random = {name for name in ("shift", "zoom") if name in given}
        self.weight, self.anchor, self.sharpen, self.deletion, self.views = weight, anchor, sharpen, deletion, views
        self.search, self.precision = Search.of(search, **search_fields), precision
        wanted = weight and anchor and start is not None
        self.teacher = copy.deepcopy(unwrap(start)).requires_grad_(False) if wanted else None  # type: ignore[arg-type]

    def draw_transforms(self, generator: torch.Generator) -> list[Transform]:
        """One image's, in the order that they are applied. There is always one, or the copy would teach nothing."""
        drawn = []
        if self.random:  # as one move, since each would blur the image
            zoom, x, y = (2 * torch.rand(3, generator=generator) - 1).tolist()
            reach, scale = MAX_SHIFT * ("shift" in self.random), MAX_LOG_ZOOM * ("zoom" in self.random)
            drawn.append(Transform.affine("random", zoom=math.exp(scale * zoom), shift=(reach * x, reach * y)))
        fixed = [transform for transform in self.transforms if transform.name not in self.random]
        coins = torch.rand(len(fixed), generator=generator)
        drawn += [transform for transform, coin in zip(fixed, coins, strict=True) if coin < 0.5]
        return drawn or [fixed[coins.argmin()]]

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

    def _draw(self, model: nn.Module, images: Images, labels: Labels, seeds: Seeds) -> tuple[Images, Tensor]:
        """The (copy, view, image) pictures, and whether each image's hiding view hides a selection's worth."""
        regions = renumber(self.search.cut(unwrap(model), images))
        saliency = self._saliency(model, images, labels, regions).cpu()
        fill = hidden_pixel(unwrap(model), images, self.search.fill)
        pictures, enough = [], []
        for i, generator in enumerate(generators(seeds, len(images))):
            image, own, count = images[i : i + 1], regions[i : i + 1], int(regions[i].max()) + 1
            keep = draw_views(saliency[i, :count], self.views, generator, self.share)
            enough.append((~keep[-2]).sum() >= round(SELECTED * count))
            copies = [(image, own)]
            # As in `evaluate`, the regions move with the image and are hidden afterwards, so the fill stays as it is.
            for transform in self.draw_transforms(generator):
                image, own = transform(image), transform.labels(own)
            copies.append((image, own))
            pictures.append(
                torch.stack([hide(x, r.expand(len(keep), -1, -1), keep.to(r.device), fill) for x, r in copies])
            )
        return torch.stack(pictures, 2), torch.stack(enough).to(images.device)

    def _penalty(self, logits: Tensor) -> Tensor:
        # Relative to each view's own size, or shrinking the masked views' logits would lower it. The difference is not
        # centred, since the search's confidence score reads the shift that a softmax ignores.
        return ((logits[0] - logits[1]).square().mean(-1) / (logits.var(-1, correction=0).mean(0) + FLOOR)).mean()

    @takes_batch
    def terms(self, model: nn.Module, images: Images, labels: Labels, seeds: Seeds = None) -> Terms:
        pictures, enough = self._draw(model, images, labels, seeds)
        logits = Classifier(model)(pictures.flatten(0, 2)).unflatten(0, pictures.shape[:3])
        shown, rest, whole = logits[:, :-2], logits[:, -2], logits[:, -1]
        terms = {
            self.name: self._penalty(logits),
            "masked_cross_entropy": F.cross_entropy(shown.flatten(0, 2), labels.repeat(2 * self.views)),
            "cross_entropy": F.cross_entropy(whole.flatten(0, 1), labels.repeat(2)),
        }
        if self.weight and self.deletion:  # Learning from scraps would otherwise raise Deletion.
            left = consistency(rest.flatten(0, 1), labels.repeat(2))
            terms["deletion"] = self.deletion * (left * enough.repeat(2)).mean()
        if self.teacher is not None:
            with inference(self.teacher.to(images.device), self.precision) as teacher:
                start = teacher(pictures[:, -1].flatten(0, 1)).unflatten(0, (2, -1)).mean(0)
            target = self.sharpen * start[None]
            drift = power(logits[:, self.anchored] - target) / (power(target) + 1e-6)
            terms["anchor"] = self.anchor * (drift * (consistency(start, labels) > SURE)).mean()
        return terms

    def combine(self, terms: Terms) -> Tensor:
        # Without the masked cross-entropy, the penalty is met by ignoring every masked view.
        others = sum(term for name, term in terms.items() if name not in (self.name, "cross_entropy"))
        return self.weight * terms[self.name] + others
