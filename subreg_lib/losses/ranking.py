"""The submodular ranking loss (paper A, Eqs. 5-7) behind the gate of Algorithm 1."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from subreg_lib.attribution.paths import SearchPath
from subreg_lib.attribution.scores import ScoreWeights, consistency
from subreg_lib.attribution.search import Search, greedy_search
from subreg_lib.attribution.views import Views
from subreg_lib.checks import check_range
from subreg_lib.losses.base import Regulariser, Seeds, Terms, generators, takes_batch
from subreg_lib.models.runtime import Classifier, at_least_float32, inference, unwrap
from subreg_lib.shapes import Images, Keep, LabelMaps, Labels
from subreg_lib.transforms import Transforms, as_transforms


class _Pairs(NamedTuple):
    """One image's terms of Eqs. 5 and 6. The last three index the rows of `subsets`."""

    subsets: Keep
    rivals: Tensor
    winners: Tensor  # the pick that each rival should lose to
    selection: int


def _pairs(path: SearchPath, width: int, sample: int | None, generator: torch.Generator) -> _Pairs:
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


class SubmodularRankingLoss(Regulariser):
    """Asks the search to take the same path, and stop at the same place, on a transformed image.

        Eq. 5: mean over steps i and rivals r of relu(score(S_(i-1) + r) - score(S_i) + margin)
        Eq. 6: relu(threshold + margin - consistency(S_k))

    S_i are the first i picks in the image and S_k its selection, all scored on the transformed copy. With several
    transforms the loss is their mean. `pairs` samples that many (step, rival) pairs an image; None takes all.

    Every view is scored without gradients; only those in an active hinge are then back-propagated, a chunk at a
    time. That is the exact gradient in memory that does not grow with the number of pairs. After a call, `stats`
    holds the shares of the batch that were `correct`, also `confident`, and `passed` the whole gate.
    """

    name, version = "subr", 5

    def __init__(
        self,
        *,
        transforms: Transforms = ("flip",),
        pairs: int | None = None,
        margin: float = 0.05,  # delta
        min_confidence: float = 0.8,  # tau_conf
        max_area: float = 0.5,  # tau_a
        search: Search | str = "exact",
        precision: str = "auto",
        chunk: int | None = None,
        **search_fields: Any,
    ) -> None:
        super().__init__()
        check_range("pairs", pairs, 1)
        for name, share in {"margin": margin, "min_confidence": min_confidence, "max_area": max_area}.items():
            check_range(name, share, 0, 1)
        self.transforms, self.pairs, self.margin = as_transforms(transforms), pairs, margin
        self.min_confidence, self.max_area = min_confidence, max_area
        self.search, self.precision, self.chunk = Search.of(search, **search_fields, early_stop=True), precision, chunk

    @takes_batch
    def terms(self, model: nn.Module, images: Images, labels: Labels, seeds: Seeds = None) -> Terms:
        model = unwrap(model)
        parameters = [p for p in model.parameters() if p.requires_grad and torch.is_grad_enabled()]
        with inference(model, self.precision, self.chunk) as net:
            images, labels = images.detach().to(net.device), labels.to(net.device)
            passed, regions, paths = self._gate(net, images, labels)
            value = at_least_float32(torch.zeros((), device=net.device, dtype=net.dtype))
            gradients = [at_least_float32(torch.zeros_like(p)) for p in parameters]
            draws = generators(seeds, len(images)) if paths else []
            for transform in self.transforms if paths else ():
                moved = Views(net, images[passed], labels[passed], regions, self.search.fill, transform)
                each = zip(passed.tolist(), paths, strict=True)
                pairs = [_pairs(path, moved.pixels.shape[1], self.pairs, draws[i]) for i, path in each]
                value = value + self._hinges(moved, pairs, len(images) * len(self.transforms), gradients)
        return {self.name: _WithGradients.apply(value, gradients, *parameters)}

    def _gate(self, net: Classifier, images: Images, labels: Labels) -> tuple[Tensor, LabelMaps, list[SearchPath]]:
        """The samples that pass, with their label maps and search paths. The cheap tests come first."""
        logits = net.predict(images)
        correct = logits.argmax(1) == labels
        index = (correct & (net.probabilities(logits).amax(1) > self.min_confidence)).nonzero()[:, 0]
        regions, paths = self.search.cut(net.model, images)[index], []
        if len(index):
            views = Views(net, images[index], labels[index], regions, self.search.fill)
            paths = greedy_search(views, self.search, max_area=self.max_area, deletion=False)
        threshold = self.search.threshold
        small = [i for i, path in enumerate(paths) if path.reaches(threshold) and path.area[-1] < self.max_area]
        counts = {"correct": int(correct.sum()), "confident": len(index), "passed": len(small)}
        self.stats = {name: count / len(images) for name, count in counts.items()}
        return index[small], regions[small], [paths[i] for i in small]

    def _hinges(self, views: Views, pairs: list[_Pairs], divisor: int, gradients: list[Tensor]) -> Tensor:
        """Eq. 7, summed over the paths and divided. Its gradient is added to `gradients`."""
        weights, labels = ScoreWeights(*self.search.weights), views.targets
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
            truncation = (self.search.threshold + self.margin - reached).relu()  # Eq. 6
            value = (torch.stack(ranking) + truncation).sum() / divisor
        if gradients:
            parameters = [p for p in views.net.model.parameters() if p.requires_grad]
            views.backpropagate(view_image, keep, torch.autograd.grad(value, logits)[0], parameters, gradients)
        return value.detach()
