"""Images from a data set, as a model takes them."""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from subreg_lib.data.images import ImageSet
from subreg_lib.models.preprocessing import Preprocessing, preprocessing_of
from subreg_lib.models.runtime import placement
from subreg_lib.shapes import Images, Labels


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


def loader_options(device: torch.device, workers: int | None) -> dict[str, Any]:
    """By default a GPU is fed by worker processes. On a CPU they would only take cores from the model."""
    on_gpu = device.type == "cuda"
    if workers is None:
        workers = min(8, (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))) if on_gpu else 0
    # Its own generator keeps a loader from drawing on the global one.
    return {"num_workers": workers, "pin_memory": on_gpu, "generator": torch.Generator()}


def load_batches(model: nn.Module, parts: Any, workers: int | None = None) -> Iterator[Batch]:
    """`load_batch` for each of a list of parts, read ahead while the model works."""
    device, read = placement(model)[0], partial(_read, preprocessing_of(model))
    options = loader_options(device, workers if len(parts) > 1 else 0)
    return (batch.to(device) for batch in DataLoader(parts, batch_size=None, collate_fn=read, **options))
