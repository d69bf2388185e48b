"""The submodular ranking loss (paper A, Eqs. 5-7) behind the gate of Algorithm 1."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from subreg_lib.attribution.draft import check_draftable
from subreg_lib.attribution.paths import THRESHOLD, Path
from subreg_lib.attribution.regions import Fill, Regions, label_maps
from subreg_lib.attribution.scores import ScoreWeights, consistency
from subreg_lib.attribution.search import SEARCHES, greedy_search
from subreg_lib.attribution.views import Views
from subreg_lib.checks import check_choice, check_range
from subreg_lib.losses.base import Regulariser, Seeds, generators
from subreg_lib.models.runtime import Classifier, at_least_float32, inference, unwrap
from subreg_lib.shapes import Images, Keep, LabelMaps, Labels


class _Pairs(NamedTuple):
    """One image's terms of Eqs. 5 and 6. The last three index the rows of `subsets`."""

    subsets: Keep
    rivals: Tensor
    winners: Tensor  # the pick that each rival should lose to
    selection: int


def _pairs(path: Path, width: int, sample: int | None, generator: torch.Generator) -> _Pairs:
    """All (step, rival) pairs along a path, or a uniform sample, whose mean estimates Eq. 5 without bias."""
    order, steps = torch.from_numpy(path.order), torch.arange(len(path.order))
    picked_at = torch.full((int(path.regions.max()) + 1,), len(order)).index_put((order,), steps)
    step, rival = (picked_at > steps[:, None]).nonzero(as_tuple=True)
    if sample is not None:
        drawn = torch.randperm(len(step), generator=generator)[:sample]
        step, rival = step[drawn], rival[drawn]
    # The winners that are needed: those of the pairs' steps, and the last, which completes the selection.
    won, winners = torch.cat([step, steps[-1:]]).unique(return_inverse=True)
    prefixes = picked_at < torch.cat([won, step])[:, None]
    subsets = prefixes.scatter(1, torch.cat([order[won], rival])[:, None], True)
    subsets = nn.functional.pad(subsets, (0, width - len(picked_at)))
    return _Pairs(subsets, len(won) + torch.arange(len(rival)), winners[:-1], len(won) - 1)


class _WithGradients(torch.autograd.Function):
    """A value whose gradients are already known, joined to the graph so that one `backward()` delivers them."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor], *parameters: Tensor) -> Tensor:
        ctx.gradients = gradients
        return value.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(upstream * gradient for gradient in ctx.gradients)


@dataclass(eq=False, kw_only=True)
class SubmodularRankingLoss(Regulariser):
    """Asks the search to take the same path, and stop at the same place, on the mirrored image.

    Every view is scored without gradients; only those in an active hinge are then back-propagated, a chunk at a
    time. That is the exact gradient in memory that does not grow with the number of pairs. After a call, `stats`
    holds the shares of the batch that were `correct`, also `confident`, and `passed` the whole gate.
    """

    name, version = "subr", 2
    pairs: int | None = None  # sample this many pairs an image; None takes all
    margin: float = 0.05  # delta
    threshold: float = THRESHOLD
    min_confidence: float = 0.8  # tau_conf
    max_area: float = 0.5  # tau_a
    weights: Sequence[float] = (1.0, 1.0, 1.0)  # consistency, confidence, collaboration
    regions: Regions = "grid"
    grid: int | None = None
    fill: Fill = "black"
    search: str = "exact"
    precision: str = "auto"
    chunk: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("search", self.search, SEARCHES)
        check_range("pairs", self.pairs, 1)
        for name in ("margin", "threshold", "min_confidence", "max_area"):
            check_range(name, getattr(self, name), 0, 1)
        ScoreWeights(*self.weights)

    def terms(self, model: nn.Module, images: Images, labels: Labels, seeds: Seeds = None) -> dict[str, Tensor]:
        model = unwrap(model)
        parameters = [p for p in model.parameters() if p.requires_grad and torch.is_grad_enabled()]
        with inference(model, self.precision, self.chunk) as net:
            if self.search == "draft":  # now, and not when a first sample gets through the gate
                check_draftable(net)
            images, labels = images.detach().to(net.device), labels.to(net.device)
            passed, regions, paths = self._gate(net, images, labels)
            value = at_least_float32(torch.zeros((), device=net.device, dtype=net.dtype))
            gradients = [at_least_float32(torch.zeros_like(p)) for p in parameters]
            if paths:
                mirrored = Views(net, images[passed].flip(-1), regions.flip(-1), self.fill)
                draws, width = generators(seeds, len(images)), mirrored.pixels.shape[1]
                pairs = [
                    _pairs(path, width, self.pairs, draws[i]) for i, path in zip(passed.tolist(), paths, strict=True)
                ]
                value = self._on_mirror(mirrored, labels[passed], pairs, len(images), gradients)
        return {self.name: _WithGradients.apply(value, gradients, *parameters)}

    def _gate(self, net: Classifier, images: Images, labels: Labels) -> tuple[Tensor, LabelMaps, list[Path]]:
        """The samples that pass, with their label maps and search paths. The cheap tests come first."""
        probability, predicted = net.predict(images).softmax(1).max(1)
        correct = predicted == labels
        index = (correct & (probability > self.min_confidence)).nonzero()[:, 0]
        regions, paths = label_maps(net.model, images, self.regions, self.grid)[index], []
        if len(index):
            views, weights = Views(net, images[index], regions, self.fill), ScoreWeights(*self.weights)
            paths = greedy_search(
                views, labels[index], weights, search=self.search, stop_at=self.threshold, max_area=self.max_area
            )
        small = [i for i, path in enumerate(paths) if path.reaches(self.threshold) and path.area[-1] < self.max_area]
        counts = {"correct": int(correct.sum()), "confident": len(index), "passed": len(small)}
        self.stats = {name: count / len(images) for name, count in counts.items()}
        return index[small], regions[small], [paths[i] for i in small]

    def _on_mirror(
        self, views: Views, labels: Labels, pairs: list[_Pairs], batch: int, gradients: list[Tensor]
    ) -> Tensor:
        """Eq. 7, summed over the paths and divided by `batch`. Its gradient is added to `gradients`."""
        weights = ScoreWeights(*self.weights)
        sizes = [len(found.subsets) for found in pairs]
        image = torch.repeat_interleave(torch.tensor(sizes)).to(labels.device)
        subsets = torch.cat([found.subsets for found in pairs]).to(labels.device)
        selections = torch.tensor([0, *sizes[:-1]]).cumsum(0) + torch.tensor([found.selection for found in pairs])

        # Kept views come first, then removed ones. Eq. 6 needs the selections' kept views whatever the weights.
        kept = slice(None) if weights.needs_kept else selections
        removed = slice(None) if weights.collaboration else slice(0)
        view_image, keep = torch.cat([image[kept], image[removed]]), torch.cat([subsets[kept], ~subsets[removed]])
        logits = views.logits(view_image, keep).requires_grad_()
        with torch.enable_grad():
            kept_logits, removed_logits = logits.tensor_split([len(image[kept])])
            score = weights.of_kept(kept_logits, labels[image]) if weights.needs_kept else logits.new_zeros(len(image))
            if weights.collaboration:
                score = score + weights.of_removed(removed_logits, labels[image])
            ranking = [
                (own[found.rivals] - own[found.winners] + self.margin).relu().mean()  # Eq. 5
                for own, found in zip(score.split(sizes), pairs, strict=True)
            ]
            reached = consistency(kept_logits[selections] if weights.needs_kept else kept_logits, labels)
            truncation = (self.threshold + self.margin - reached).relu()  # Eq. 6
            value = (torch.stack(ranking) + truncation).sum() / batch
        if gradients:
            parameters = [p for p in views.net.model.parameters() if p.requires_grad]
            views.backpropagate(view_image, keep, torch.autograd.grad(value, logits)[0], parameters, gradients)
        return value.detach()
