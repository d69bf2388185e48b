"""`sr.find_shortcuts`: does a small patch of one class turn other pictures into that class?"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor, nn

from subreg_lib.attribution.patches import first_picks
from subreg_lib.attribution.regions import colours
from subreg_lib.batches import load_batch, load_batches, seed_for
from subreg_lib.checks import check_range
from subreg_lib.config import Config
from subreg_lib.data.images import UNLABELLED, Dataset, ImageSet
from subreg_lib.losses.base import generators
from subreg_lib.models.heads import output_indices
from subreg_lib.models.runtime import Classifier, inference, own_random_state
from subreg_lib.progress import progress
from subreg_lib.shapes import Images, Labels

DONORS, HOSTS, POOL = 12, 8, 64  # donors a class; hosts a donor, which are drawn from a pool of this many pictures
MIN_DONORS = 5
THRESHOLD = 0.25  # a class is flagged if its whole interval is above this
Z = 1.96


class _Trial(NamedTuple):
    """A batch of donors. The last four are (donor, host)."""

    donors: Images
    patches: Tensor
    pool: Images
    hosts: Tensor  # places in the pool
    counts: Tensor  # False where a donor has run out of hosts
    hijacked: Tensor
    by_chance: Tensor


class Evidence(NamedTuple):
    """One class's pictures as uint8 (donor, height, width, 3) arrays, the strongest donor first."""

    donors: np.ndarray
    patches: np.ndarray  # the donors, dimmed but for the patch
    hijacked: np.ndarray  # a picture of another class with that patch on it
    fooled: list[bool]  # whether the model takes that picture for the donor's class

    def sheet(self) -> Image.Image:
        """The three as rows of one picture, which a notebook shows."""
        return Image.fromarray(np.vstack([np.hstack(list(row)) for row in self[:3]]))


def find_shortcuts(
    model: nn.Module, images: ImageSet | Dataset, limit: int | None = None, *, config: Config | None = None
) -> pd.DataFrame:
    """Paste each donor's first picks onto pictures of other classes. One row a class; see docs/shortcuts.md.

        found = find_shortcuts(model, data.test)

    `hijack` is the share of those pictures that turn into the donor's class, `low` and `high` are its 95% interval,
    and `chance` is the same share for a patch from a random place. There are `limit` donors in all, or 12 a class.
    """
    images, config = _labelled(images), config or Config()
    donors = _donors(images, limit)
    with inference(model, config.precision) as net, own_random_state(device=net.device):
        shares = [
            torch.stack([t.hijacked.sum(1), t.by_chance.sum(1)], 1) / t.counts.sum(1, keepdim=True)
            for t in _trials(net, donors, images, config)
        ]
    rows = pd.DataFrame(torch.cat(shares).tolist(), [r.label for r in donors.records], ["hijack", "chance"])
    classes = rows.dropna().groupby(level=0)
    found = classes.mean().reindex(range(len(images.classes)))
    count = classes.size().reindex(found.index, fill_value=0)
    low, high = wilson(found.hijack, count)
    flagged = (low > THRESHOLD) & (count >= MIN_DONORS)
    columns = {"name": images.classes, "hijack": found.hijack, "low": low, "high": high, "flagged": flagged}
    return pd.DataFrame(columns | {"donors": count, "chance": found.chance})


def evidence(
    model: nn.Module, images: ImageSet | Dataset, name: str, count: int = 6, *, config: Config | None = None
) -> Evidence:
    """What is behind one class's row of `find_shortcuts`: its `count` strongest donors."""
    images, config = _labelled(images), config or Config()
    check_range("count", count, 1)
    donors, found = images.of_class(name).spread(max(count, DONORS)), []
    with inference(model, config.precision) as net, own_random_state(device=net.device):
        for t in _trials(net, donors, images, config):
            host = t.hosts.gather(1, t.hijacked.int().argmax(1, keepdim=True))[:, 0]
            own, other = colours(net.model, t.donors), colours(net.model, t.pool[host])
            pictures = torch.stack([own, own.where(t.patches, own / 4), own.where(t.patches, other)], 1)
            found.append(((255 * pictures).round().byte().cpu(), t.hijacked.sum(1).cpu()))
    pictures, strength = map(torch.cat, zip(*found, strict=True))
    best = strength.argsort(descending=True, stable=True)[:count]
    own, patches, pasted = pictures[best].expand(-1, -1, 3, -1, -1).permute(1, 0, 3, 4, 2).contiguous().numpy()
    return Evidence(own, patches, pasted, (strength[best] > 0).tolist())


def wilson(share: pd.Series, count: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Wilson's 95% interval. A donor counts as one coin, since no share varies more than a coin with its mean."""
    pull = Z**2 / count
    centre, half = share + pull / 2, (pull * share * (1 - share) + pull**2 / 4) ** 0.5
    return ((centre - half) / (1 + pull)).clip(0, share), ((centre + half) / (1 + pull)).clip(share, 1)


def _labelled(images: ImageSet | Dataset) -> ImageSet:
    images = images.test if isinstance(images, Dataset) else images
    if not isinstance(images, ImageSet):
        raise ValueError(f"Shortcuts are looked for in a split, such as data.test, not in a {type(images).__name__}.")
    images = replace(images, records=[record for record in images.records if record.label != UNLABELLED])
    if len({record.label for record in images.records}) < 2:
        raise ValueError("Looking for shortcuts needs labelled pictures of two or more classes.")
    return images


def _donors(images: ImageSet, limit: int | None) -> ImageSet:
    if limit is not None:
        return images.spread(limit)
    return replace(images, records=[record for group in images.by_class() for record in group[:DONORS]])


def _taken_for(net: Classifier, logits: Tensor, targets: Labels) -> Tensor:
    """(target, picture), from logits of shape (target or 1, picture, class)."""
    own = logits.take_along_dim(targets[:, None, None], 2)[..., 0]
    return own > 0 if net.multi_label else logits.argmax(2) == targets[:, None]


def _trials(net: Classifier, donors: ImageSet, images: ImageSet, config: Config) -> Iterator[_Trial]:
    pool, pool_labels, _ = load_batch(net.model, images.spread(POOL))
    before = net.predict(pool)[None]
    outputs = pool_labels.new_tensor(output_indices(net.model, images.classes, before.shape[2]))
    parts = donors.parts(DONORS if net.device.type == "cpu" else POOL)
    batches = zip(parts, load_batches(net.model, parts, config.workers), strict=True)
    for part, (pictures, labels, _) in progress(batches, "looking for shortcuts", len(parts)):
        targets = outputs[labels]
        patches = first_picks(net, pictures, targets)
        # A donor's draws depend on its name alone, so `evidence` shows what `find_shortcuts` counted.
        draws = generators([seed_for(config.seed, record.name) for record in part.records], len(part))
        lots = torch.stack([torch.rand(len(pool) + 1, generator=one) for one in draws]).to(net.device)
        # A host that the model takes for the class already cannot be turned into it.
        free = (pool_labels != labels[:, None]) & ~_taken_for(net, before, targets)
        lot, hosts = lots[:, 1:].where(free, -1).topk(min(HOSTS, len(pool)))
        counts, turned = lot >= 0, []
        for shown in (patches, patches.flip(-1, -2)):
            pasted = pictures[:, None].where(shown[:, None], pool[hosts])
            turned.append(
                _taken_for(net, net.predict(pasted.flatten(0, 1)).unflatten(0, hosts.shape), targets) & counts
            )
        yield _Trial(pictures, patches, pool, hosts, counts, *turned)
