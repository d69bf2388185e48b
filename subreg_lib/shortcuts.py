"""`sr.find_shortcuts`: does a small patch of one class turn other pictures into that class?"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor, nn

from subreg_lib.attribution.patches import cell_gains, patch_of
from subreg_lib.attribution.regions import colours
from subreg_lib.attribution.stamps import find_stamps
from subreg_lib.batches import load_batch, load_batches, seed_for
from subreg_lib.checks import check_range
from subreg_lib.config import Config
from subreg_lib.data.images import UNLABELLED, Dataset, ImageSet
from subreg_lib.losses.base import generators
from subreg_lib.models.heads import output_indices
from subreg_lib.models.runtime import Classifier, inference, own_random_state
from subreg_lib.progress import progress
from subreg_lib.shapes import Images

DONORS, HOSTS, POOL = 16, 8, 64  # donors a class; hosts a donor, which are drawn from a pool of this many pictures
PICKS = 2  # cells in a patch
# A class is flagged if it hijacks more than STRONG, or more than WEAK with a detail that repeats by more than REPEAT.
STRONG, WEAK, REPEAT = 0.75, 0.15, 0.19
AHEAD = 0.05  # of the median class's repeat
MIN_DONORS, Z = 5, 1.96


class _Trial(NamedTuple):
    """One class's donors."""

    donors: Images
    patches: Tensor  # (donor, 1, height, width)
    hosts: Tensor  # (donor, host, channel, height, width)
    turned: Tensor  # (donor, host): 1 or 0, and NaN where too few hosts could be turned
    repeat: float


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
    model: nn.Module, images: ImageSet | Dataset, donors: int = DONORS, *, config: Config | None = None
) -> pd.DataFrame:
    """Paste the patches of `donors` pictures of each class onto pictures of other classes. See docs/shortcuts.md.

        found = find_shortcuts(model, data)

    Returns a row for each class. `hijack` is the share of those pictures that turn into the class, from `low` to `high`
    with 95% confidence. `repeat` is how much better a detail matches the class's other pictures than the rest.
    """
    images, config, rows = _labelled(images), config or Config(), {}
    check_range("donors", donors, 1)
    parts = [replace(images, records=group[:donors]) for group in images.by_class()]
    with inference(model, config.precision) as net, own_random_state(device=net.device):
        pool, batches = _Pool(net, images, config.seed), load_batches(net.model, parts, config.workers)
        for part, batch in progress(zip(parts, batches, strict=True), "looking for shortcuts", len(parts)):
            trial = pool.try_out(part, batch.images)
            shares = pd.Series(trial.turned.nanmean(1).tolist())
            rows[part.records[0].label] = {"hijack": shares.mean(), "repeat": trial.repeat, "donors": shares.count()}
    found = pd.DataFrame.from_dict(rows, orient="index").reindex(range(len(images.classes)))
    found = found.assign(name=list(images.classes), donors=found.donors.fillna(0).astype(int))
    found["low"], found["high"] = wilson(found.hijack, found.donors)
    return found.assign(flagged=flags(found))[["name", "hijack", "low", "high", "repeat", "donors", "flagged"]]


def flags(found: pd.DataFrame) -> pd.Series:
    """A class must stand out, since in some data every class has a telling part, or pictures that are much alike."""
    hijack, repeat = (found[column].quantile(0.5, interpolation="lower") for column in ("hijack", "repeat"))
    strong = (found.hijack > STRONG) & (found.low > hijack)
    marked = (found.hijack > WEAK) & (found["repeat"] > max(REPEAT, repeat + AHEAD))
    return (strong | marked) & (found.donors >= MIN_DONORS)


def evidence(
    model: nn.Module, images: ImageSet | Dataset, name: str, count: int = 6, *, config: Config | None = None
) -> Evidence:
    """What is behind one class's row of `find_shortcuts`: its `count` strongest donors."""
    images, config = _labelled(images), config or Config()
    check_range("count", count, 1)
    part = images.of_class(name).spread(max(count, DONORS))
    with inference(model, config.precision) as net, own_random_state(device=net.device):
        trial = _Pool(net, images, config.seed).try_out(part, load_batch(net.model, part).images)
    turned = trial.turned.nan_to_num()
    best = turned.sum(1).argsort(descending=True, stable=True)[:count]
    # Each is shown on another of the hosts that it turned, where there is a choice.
    host = (turned[best] + torch.eye(len(best), turned.shape[1], device=best.device) / 2).argmax(1)
    own, patch = colours(model, trial.donors[best]), trial.patches[best]
    pictures = torch.stack([own, own.where(patch, own / 4), own.where(patch, colours(model, trial.hosts[best, host]))])
    pictures = (255 * pictures).round().byte().cpu().expand(-1, -1, 3, -1, -1).permute(0, 1, 3, 4, 2).contiguous()
    donors, patches, pasted = pictures.numpy()
    return Evidence(donors, patches, pasted, turned[best, host].bool().tolist())


def wilson(share: pd.Series, count: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Wilson's 95% interval. A donor counts as one coin, since no share varies more than a coin with its mean."""
    pull = Z**2 / count
    centre, half = share + pull / 2, (pull * share * (1 - share) + pull**2 / 4) ** 0.5
    return ((centre - half) / (1 + pull)).clip(0, share), ((centre + half) / (1 + pull)).clip(share, 1)


def _labelled(images: ImageSet | Dataset) -> ImageSet:
    if isinstance(images, Dataset):  # a cue that only the training pictures carry would be missed in the test split
        images = replace(images.train, records=[*images.train.records, *images.val.records, *images.test.records])
    if not isinstance(images, ImageSet):
        raise ValueError(f"Shortcuts are looked for in a split, such as data.test, not in a {type(images).__name__}.")
    images = replace(images, records=[record for record in images.records if record.label != UNLABELLED])
    if len({record.label for record in images.records}) < 2:
        raise ValueError("Looking for shortcuts needs labelled pictures of two or more classes.")
    return images


class _Pool:
    """The pictures that patches are pasted onto."""

    def __init__(self, net: Classifier, images: ImageSet, seed: int) -> None:
        self.net, self.seed = net, seed
        self.pictures, self.labels, _ = load_batch(net.model, images.spread(POOL))
        self.logits = net.predict(self.pictures)
        self.outputs = output_indices(net.model, images.classes, self.logits.shape[1])

    def _taken_for(self, logits: Tensor, target: int) -> Tensor:
        return logits[..., target] > 0 if self.net.multi_label else logits.argmax(-1) == target

    def try_out(self, part: ImageSet, donors: Images) -> _Trial:
        others, target = self.labels != (label := part.records[0].label), self.outputs[label]
        gains = cell_gains(self.net, donors, self.labels.new_full((len(donors),), target))
        stamps, repeat = find_stamps(donors, self.pictures[others])
        patches = patch_of(donors, gains, PICKS) | stamps  # a model may need the whole of a wide mark

        # A donor's draws depend on its name alone, so `evidence` shows what `find_shortcuts` counted.
        draws = generators([seed_for(self.seed, record.name) for record in part.records], len(part))
        lots = torch.stack([torch.rand(len(others), generator=one) for one in draws]).to(self.net.device)
        # A picture that the model takes for the class already cannot be turned into it.
        lot, chosen = lots.where(others & ~self._taken_for(self.logits, target), -1).topk(min(HOSTS, len(others)))
        hosts = self.pictures[chosen]
        logits = self.net.predict(donors[:, None].where(patches[:, None], hosts).flatten(0, 1))
        turned = self._taken_for(logits, target).view_as(chosen).float().where(lot >= 0, torch.nan)
        return _Trial(donors, patches, hosts, turned, repeat)
