"""Consistency: a partly hidden image and its transformed copy should get the same logits."""

import copy
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from subreg_lib.attribution.dense import dense_maps
from subreg_lib.attribution.paths import SELECTED
from subreg_lib.attribution.regions import hidden_pixel, renumber
from subreg_lib.attribution.scores import consistency, margin
from subreg_lib.attribution.search import Search
from subreg_lib.attribution.views import Views, hide
from subreg_lib.batches import load_batch
from subreg_lib.checks import check_range
from subreg_lib.data.images import ImageSet
from subreg_lib.losses.base import Regulariser, Seeds, Terms, generators, takes_batch
from subreg_lib.metrics.overlap import QUARTER
from subreg_lib.models.runtime import Classifier, inference, unwrap
from subreg_lib.shapes import Images, Keep, LabelMaps, Labels
from subreg_lib.transforms import Transform, Transforms, as_transforms, warp

MAX_SHIFT, MAX_LOG_ZOOM = 0.075, 0.225  # about one and a half times the moves that `evaluate` makes
SURE = 0.8  # the starting model anchors an image only if it gives the label this much, which a new head does not
WEAK_START, SAMPLE = 0.15, 64  # see `safe_weight`
FLOOR = 0.25  # the power of two logits that are 1 apart; without it, an undecided view would divide by nearly 0


class Drawn(NamedTuple):
    pictures: Tensor  # (copy, view, image, channel, height, width); the first copy is unmoved
    enough: Tensor  # whether each image's hiding view hides a selection's worth


def power(logits: Tensor) -> Tensor:
    """Each image's mean square, over all else, once the shift that a softmax ignores is taken out."""
    return logits.var(-1, correction=0).flatten(0, -2).mean(0)


def safe_weight(weight: float, start: nn.Module, images: ImageSet, precision: str = "auto") -> float:
    """The weight for training from `start`. Only the pictures that it is sure of are anchored, and where those are
    under half, the full penalty is met by answering nothing at all."""
    with inference(start, precision) as net:
        pictures, labels, _ = load_batch(net.model, images.spread(SAMPLE))
        sure = consistency(net.predict(pictures), labels) > SURE
    return weight if sure.float().mean() >= 0.5 else WEAK_START * weight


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
        weight: float = 15.0,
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

    def move(self, images: Images, regions: LabelMaps, draws: list[torch.Generator]) -> tuple[Images, LabelMaps]:
        """Each image's copy. As in `evaluate`, its regions move with it, and are hidden afterwards."""
        if self.random:  # as one move, since each would blur the image
            zoom, *shift = (2 * torch.stack([torch.rand(3, generator=one) for one in draws]) - 1).T
            scale = (-MAX_LOG_ZOOM * ("zoom" in self.random) * zoom).exp()[:, None, None]
            offset = -2 * MAX_SHIFT * ("shift" in self.random) * torch.stack(shift, 1)[..., None]
            matrices = scale * torch.cat([torch.eye(2).expand(len(draws), 2, 2), offset], 2)
            images, regions = warp(images, matrices), warp(regions[:, None], matrices, "nearest")[:, 0]
        fixed = [transform for transform in self.transforms if transform.name not in self.random]
        coins = torch.stack([torch.rand(len(fixed), generator=one) for one in draws], 1)
        # A copy that no transform was drawn for would teach nothing, so it gets the one with the lowest coin.
        chosen = (coins < 0.5) if self.random else (coins < 0.5) | (coins == coins.amin(0))
        for transform, own in zip(fixed, chosen.to(images.device)[..., None, None], strict=True):
            images = torch.where(own[:, None], transform(images), images)
            regions = torch.where(own, transform.labels(regions), regions)
        return images, regions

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

    def draw(self, model: nn.Module, images: Images, labels: Labels, seeds: Seeds = None) -> Drawn:
        """What the model is shown for this batch."""
        regions, draws = renumber(self.search.cut(unwrap(model), images)), generators(seeds, len(images))
        saliency, counts = self._saliency(model, images, labels, regions).cpu(), regions.amax((1, 2)).cpu() + 1
        each = zip(saliency, counts.tolist(), draws, strict=True)
        drawn = [draw_views(own[:count], self.views, one, self.share) for own, count, one in each]
        keep = pad_sequence([own.T for own in drawn], padding_value=True).permute(2, 1, 0)  # (view, image, region)
        enough = (~keep[-2]).sum(1) >= (SELECTED * counts).round()

        fill, masks = hidden_pixel(unwrap(model), images, self.search.fill), keep.to(images.device)
        copies = (images, regions), self.move(images, regions, draws)
        pictures = torch.stack([torch.stack([hide(x, own, mask, fill) for mask in masks]) for x, own in copies])
        return Drawn(pictures, enough.to(images.device))

    def _penalty(self, logits: Tensor) -> Tensor:
        # Relative to each view's own size, or shrinking the masked views' logits would lower it. The difference is not
        # centred, since the search's confidence score reads the shift that a softmax ignores.
        return ((logits[0] - logits[1]).square().mean(-1) / (logits.var(-1, correction=0).mean(0) + FLOOR)).mean()

    @takes_batch
    def terms(self, model: nn.Module, images: Images, labels: Labels, seeds: Seeds = None) -> Terms:
        pictures, enough = self.draw(model, images, labels, seeds)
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
