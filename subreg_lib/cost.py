"""Roughly how long a step will take, before it starts: a count of forward passes times the measured time of one."""

import sys
import time

import torch
from torch import nn

from subreg_lib.attribution.patches import GRID
from subreg_lib.attribution.paths import SELECTED
from subreg_lib.attribution.regions import grid_side
from subreg_lib.config import Config
from subreg_lib.data.images import Dataset
from subreg_lib.models.preprocessing import preprocessing_of
from subreg_lib.models.runtime import inference
from subreg_lib.shapes import Images
from subreg_lib.shortcuts import DONORS, HOSTS

BACKWARD = 3.5  # a pass with its backward pass, in forward passes
DRAFTED_PICK = 10
DONOR = GRID**2 + HOSTS  # finding its patch, and trying it on other pictures


def _blank(model: nn.Module) -> Images:
    preprocessing = preprocessing_of(model)
    return torch.zeros(1, len(preprocessing.mean), *preprocessing.size)


def region_count(model: nn.Module, config: Config) -> int:
    return grid_side(_blank(model), config.grid) ** 2


def pass_seconds(model: nn.Module, precision: str = "auto") -> float:
    """One image's share of a forward pass."""
    with inference(model, precision) as net, net.fixed_weights():
        images = _blank(model).expand(net.chunk(_blank(model)), -1, -1, -1).to(net.device)
        times = []
        for _ in range(3):
            start = time.perf_counter()
            net.model(images.to(net.dtype))
            torch.get_device_module(net.device).synchronize()
            times.append(time.perf_counter() - start)
    return min(times) / len(images)


def search_passes(search: str, regions: int, share: float) -> float:
    """For a search that picks this share of the regions."""
    return share * regions * (DRAFTED_PICK if search == "draft" else regions * (2 - share))


def training_passes(method: str, config: Config, regions: int) -> float:
    """For one image in one epoch."""
    exact = config.exact_recipe
    pairs = SELECTED * regions**2 if exact or config.pairs is None else 2 * config.pairs
    extra = {
        "subr": search_passes("exact" if exact else config.search, regions, SELECTED) + 3 * pairs,
        "gc": 6 * BACKWARD,
        "cgc": 1.5 * BACKWARD,
        **dict.fromkeys(("consistency", "augmented"), 5 * BACKWARD + 3),
        **dict.fromkeys(("mirror", "masked"), (2 * config.mirror_views + 3) * BACKWARD + 3),
    }
    return BACKWARD + sum(extra.get(name, 0) for name in method.split("+"))


def in_words(seconds: float) -> str:
    if seconds < 60:
        return "under a minute"
    return f"about {seconds / 60:.0f} min" if seconds < 90 * 60 else f"about {seconds / 3600:.1f} h"


def announce_training(model: nn.Module, data: Dataset, method: str, config: Config) -> None:
    images = config.epochs * len(data.train) + len(data.val)
    step = f"Training ({method}, {config.epochs} epochs of {len(data.train)} images)"
    _announce(step, images * training_passes(method, config, region_count(model, config)), model, config)


def announce_audit(model: nn.Module, data: Dataset, config: Config) -> None:
    searched = min(config.search_limit or len(data.test), len(data.test))
    passes = 4 * searched * search_passes(config.test_search, region_count(model, config), SELECTED / 2)  # and 3 copies
    passes += len(data.test) + DONOR * min(DONORS * len(data.classes), len(data.train) + len(data.val) + len(data.test))
    _announce(f"Auditing {searched} images", passes, model, config)


def _announce(step: str, passes: float, model: nn.Module, config: Config) -> None:
    seconds = passes * pass_seconds(model, config.precision)
    print(f"{step} takes {in_words(seconds)} here, less if some of it is stored.", file=sys.stderr, flush=True)
