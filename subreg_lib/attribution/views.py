"""Logits of images with some regions hidden, in bounded chunks."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from subreg_lib.attribution.regions import Fill, hidden_pixel, patch_regions, renumber
from subreg_lib.models import vit
from subreg_lib.models.runtime import Classifier, at_least_float32
from subreg_lib.models.towers import Tower, tower_of
from subreg_lib.shapes import Images, Keep, LabelMaps, Labels, Logits, Tokens
from subreg_lib.transforms import Transform


def hide(images: Images, regions: LabelMaps, keep: Keep, fill: Tensor) -> Images:
    shown = keep.gather(1, regions.flatten(1)).view_as(regions)
    return torch.where(shown[:, None], images, fill)


class Views:
    """A batch of images cut into regions, each with a target class. A view is an image's index and a row of `keep`.

    With a `transform`, the regions move with the images. Their ids and areas stay those of the unmoved images, so
    that a path through these views compares with a path through those.
    """

    def __init__(
        self,
        net: Classifier,
        images: Images,
        targets: Labels,
        regions: LabelMaps,
        fill: Fill,
        transform: Transform | None = None,
    ) -> None:
        self.net, self.targets, self.chunk = net, targets, net.chunk(images)
        # A GPU's chunk is sized for passes that keep no activations.
        self.graph_chunk = self.chunk if net.device.type == "cpu" else max(1, self.chunk // 4)
        self.images = (transform(images) if transform else images).detach().to(net.device, net.dtype)
        self.unmoved_regions = regions = renumber(regions.to(net.device))
        self.regions = transform.labels(regions) if transform else regions
        self.fill = hidden_pixel(net.model, self.images, fill)
        # (image, region); 0 pads an image that has fewer regions than the others.
        ids = regions.flatten(1)
        self.pixels = ids.new_zeros(len(ids), int(ids.max()) + 1).scatter_add(1, ids, torch.ones_like(ids))

        # Where regions are made of whole patches, a view is a choice between two embeddings of each token.
        self._token_region = patch_regions(self.regions, net.model.patch_embed.patch_size) if net.stock else None
        if self._token_region is not None:
            self._shown = torch.cat([vit.embed(net.model, part) for part in self.images.split(self.chunk)])
            self._hidden = vit.embed(net.model, self.fill.expand_as(self.images[:1]))
            # The prefix tokens are the same in both, so any region will do for them.
            self._token_region = torch.nn.functional.pad(self._token_region, (net.model.num_prefix_tokens, 0))

    def table(self, *leading: int) -> Tensor:
        """Zeros of shape (*leading, image, region), in the logits' type."""
        return at_least_float32(self.images.new_zeros(*leading, *self.pixels.shape))

    def send(self, x: Tensor) -> Tensor:
        """To the model's device, without waiting for the work that is queued there."""
        return x.to(self.net.device, non_blocking=self.net.device.type == "cuda")

    @cached_property
    def tower(self) -> Tower | None:
        return tower_of(self.net, self.images)

    def _pictures(self, image: Tensor, keep: Keep) -> Images:
        return hide(self.images[image], self.regions[image], keep, self.fill)

    def _from_pixels(self, image: Tensor, keep: Keep) -> Logits:
        return self.net(self._pictures(image, keep))

    def blended(self, image: Tensor, strength: Tensor) -> Logits:
        """`logits` with each region shown at a strength from 0 to 1, in one chunk."""
        regions = self.regions[image]
        shown = strength.gather(1, regions.flatten(1)).view_as(regions)[:, None]
        with self.net.fixed_weights():
            logits = self.net(self.fill + shown * (self.images[image] - self.fill))
        return self.net.for_targets(logits, self.targets[image])

    def tokens(self, image: Tensor, keep: Keep) -> Tokens:
        """What the blocks of a ViT are given."""
        image, keep = self.send(image), self.send(keep)
        if self._token_region is None:
            assert self.tower
            return self.tower.embed(self._pictures(image, keep))
        return torch.where(keep.gather(1, self._token_region[image])[..., None], self._shown[image], self._hidden)

    def _from_tokens(self, image: Tensor, keep: Keep) -> Logits:
        return self.net.as_logits(vit.classify(self.net.model, self.tokens(image, keep)))

    def logits(self, image: Tensor, keep: Keep) -> Logits:
        """Their softmax gives the targets' probabilities."""
        image, keep = self.send(image), self.send(keep)
        parts = -(-len(image) // self.chunk)  # of even size: a small last chunk would run inefficiently
        chunks = map(self._forward, image.tensor_split(parts), keep.tensor_split(parts), strict=True)
        return self.net.for_targets(torch.cat(list(chunks)), self.targets[image])

    def blank(self) -> Logits:
        """`logits` with everything hidden. All the images then look alike, so one pass serves."""
        logits = self._forward(self.targets.new_zeros(1), self.pixels[:1] < 0)
        return self.net.for_targets(logits.expand(len(self.targets), -1), self.targets)

    def _forward(self, image: Tensor, keep: Keep) -> Logits:
        with self.net.fixed_weights():
            return (self._from_tokens if self.net.stock else self._from_pixels)(image, keep)

    def backpropagate(
        self, image: Tensor, keep: Keep, upstream: Logits, parameters: Sequence[Tensor], totals: Sequence[Tensor]
    ) -> None:
        """Add to `totals` the parameters' gradients, given those of the views' logits. One chunk's graph is alive."""
        for part in upstream.any(1).nonzero()[:, 0].split(self.graph_chunk) if upstream.any() else ():
            with torch.enable_grad():
                logits = self.net.for_targets(self._from_pixels(image[part], keep[part]), self.targets[image[part]])
            gradients = torch.autograd.grad(logits, parameters, upstream[part], materialize_grads=True)
            for total, gradient in zip(totals, gradients, strict=True):
                total += gradient
