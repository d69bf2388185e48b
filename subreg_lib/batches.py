"""Images from a data set, as a model takes them."""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from subreg_lib import parallel
from subreg_lib.config import Config
from subreg_lib.data.images import ImageSet
from subreg_lib.models.preprocessing import Preprocessing, preprocessing_of
from subreg_lib.models.runtime import own_random_state, placement
from subreg_lib.shapes import Images, Labels
from subreg_lib.storage import digest


class Batch(NamedTuple):
    images: Images
    labels: Labels
    boxes: Sequence[Tensor]

    def to(self, device: torch.device) -> Batch:
        return Batch(self.images.to(device), self.labels.to(device), self.boxes)


def _read(preprocessing: Preprocessing, part: Any) -> Batch:
    inputs, boxes = zip(*(preprocessing.for_evaluation(picture, own) for picture, _, own in part), strict=True)
    return Batch(torch.stack(inputs), torch.tensor([record.label for record in part.records]), boxes)


def load_batch(model: nn.Module, part: ImageSet) -> Batch:
    """A few images as this model takes them, on its device."""
    return _read(preprocessing_of(model), part).to(placement(model)[0])


def _loader_options(device: torch.device, workers: int | None) -> dict[str, Any]:
    """By default a GPU is fed by worker processes. On a CPU they would only take cores from the model."""
    on_gpu = device.type == "cuda"
    if workers is None:
        workers = min(8, (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))) if on_gpu else 0
    # Its own generator keeps a loader from drawing on the global one.
    return {"num_workers": workers, "pin_memory": on_gpu, "generator": torch.Generator()}


def load_batches(model: nn.Module, parts: Any, workers: int | None = None) -> Iterator[Batch]:
    """`load_batch` for each of a list of parts, read ahead while the model works."""
    device, read = placement(model)[0], partial(_read, preprocessing_of(model))
    options = _loader_options(device, workers if len(parts) > 1 else 0)
    return (batch.to(device) for batch in DataLoader(parts, batch_size=None, collate_fn=read, **options))


def seed_for(*parts: object) -> int:
    return int(digest(*parts), 16) >> 1


class _Augmented(torch.utils.data.Dataset):
    """All epochs end to end. An item's crop and its loss's seed depend on its position alone."""

    def __init__(self, images: ImageSet, preprocessing: Preprocessing, config: Config) -> None:
        self.images, self.preprocessing, self.config = images, preprocessing, config

    def __getitem__(self, position: int) -> tuple[Tensor, int, int]:
        picture, label, _ = self.images[position % len(self.images)]
        with own_random_state(seed_for(self.config.seed, "crop", position)):
            image = self.preprocessing.for_training(picture, self.config.min_crop or 0, bool(self.config.flip))
        return image, label, seed_for(self.config.seed, "loss", position)


class TrainingBatch(NamedTuple):
    """This process's part of a batch."""

    images: Images
    labels: Labels
    seeds: list[int]
    size: int  # of this part; 0 if its one sample is only borrowed
    whole_size: int


def training_batches(model: nn.Module, images: ImageSet, config: Config, first_step: int) -> Iterator[TrainingBatch]:
    """Every step's batch from `first_step` on. They are the same after a break, and for any number of processes."""
    generator, device = torch.Generator().manual_seed(config.seed), placement(model)[0]
    epochs = (epoch * len(images) + torch.randperm(len(images), generator=generator) for epoch in range(config.epochs))
    batches = [batch for positions in epochs for batch in positions.split(config.batch_size)][first_step:]
    # A process with no share still has to take the step, so it borrows a sample.
    shares = (list(parallel.my_share(batch.tolist())) or batch[:1].tolist() for batch in batches)
    dataset = _Augmented(images, preprocessing_of(model), config)
    loader = DataLoader(dataset, batch_sampler=shares, **_loader_options(device, config.workers))
    for batch, (inputs, labels, seeds) in zip(batches, loader, strict=True):
        size = len(parallel.my_share(range(len(batch))))
        yield TrainingBatch(inputs.to(device), labels.to(device), seeds.tolist(), size, len(batch))
