"""`sr.explain`: from whatever the user has to Explanations."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from subreg_lib.attribution.dense import MapFunction
from subreg_lib.attribution.explainer import SEARCH, Explainer
from subreg_lib.attribution.explanation import Explanation
from subreg_lib.attribution.regions import colours
from subreg_lib.checks import check_choice, check_range
from subreg_lib.config import Config
from subreg_lib.models.heads import class_ids, class_names
from subreg_lib.models.inputs import as_batch
from subreg_lib.models.preprocessing import preprocessing_of
from subreg_lib.models.runtime import Classifier, inference, own_random_state, resolve_precision
from subreg_lib.shapes import Images, Labels


def explain(
    model: nn.Module,
    images: Any,
    *,
    method: str | MapFunction = SEARCH,
    target: int | str | Sequence[int | str] | Tensor | None = None,
    config: Config | None = None,
    chunk: int | None = None,
    **settings: Any,
) -> Any:
    """Explain one image (giving an Explanation) or a list or batch (giving a list).

        e = explain(model, "cat.jpg", target="tabby")

    A tensor is what the model takes, already normalised. A path, PIL image or uint8 array is preprocessed.
    `settings` are `search`, the fields of a Search, `precision`, and a dense method's options (docs/api.md).
    The search is the drafted one, unless `search="exact"` or a `config` says otherwise.
    The model's mode, gradients and hooks, and the random state, are left as they were.
    """
    explainer = Explainer.of(model, method, config, "draft", **settings)
    many = isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4
    sources = images if many else [images]
    if not len(sources):
        return []
    with inference(model, explainer.precision, chunk) as net, own_random_state(device=net.device):
        batch = as_batch(net.model, sources).to(net.device)
        found = explainer(net, batch, None if target is None else _as_targets(net, batch, target))

    pictures = (255 * colours(net.model, batch)).round().byte().cpu()
    pictures = (pictures if pictures.shape[1] == 3 else pictures[:, :1].expand(-1, 3, -1, -1)).permute(0, 2, 3, 1)
    targets, precision, explanations = found.targets.tolist(), resolve_precision(model, explainer.precision), []
    for i, (source, label) in enumerate(zip(sources, class_names(net.model, targets), strict=True)):
        extra: dict[str, Any] = {}
        if found.regions is not None:
            extra |= {"regions": found.regions[i].cpu().numpy().copy(), "path": found.paths[i]}
            extra |= {"search": explainer.search.kind, "threshold": explainer.search.threshold}
        if found.agreement is not None:
            extra |= {
                "agreement": float(found.agreement[i]),
                "search": explainer.search.kind if method == SEARCH else None,
            }
        if not isinstance(source, Tensor):
            source = Path(source).expanduser().absolute() if isinstance(source, str | os.PathLike) else source
            extra |= {"source": source, "window": preprocessing_of(net.model).window}
        heatmap, picture = found.maps[i].numpy(), pictures[i].numpy()
        explanations.append(Explanation(heatmap, targets[i], label, picture, explainer.name, precision, **extra))
    return explanations if many else explanations[0]


def _as_targets(net: Classifier, images: Images, target: Any) -> Labels:
    targets, classes = np.asarray(target.cpu() if isinstance(target, Tensor) else target, object), net.outputs(images)
    indices = np.array([_index_of(net.model, one, classes) if isinstance(one, str) else one for one in targets.flat])
    if indices.dtype.kind not in "iu" or targets.shape not in ((), (len(images),)):
        raise ValueError(f"target must be one class, or one for each of the {len(images)} images: got {target}.")
    for index in (indices.min(), indices.max()):
        check_range("target", int(index), 0, classes - 1)
    return torch.tensor(indices, dtype=torch.long, device=net.device).expand(len(images))


def _index_of(model: nn.Module, name: str, classes: int) -> int:
    """By the name that an Explanation shows, or by an ImageNet synset."""
    if (ids := class_ids(model)) is None:
        raise ValueError(f"The model's classes have no names, so {name!r} is none. Give an index, or classes=.")
    names = class_names(model, range(classes))
    matches = [i for i, both in enumerate(zip(ids, names, strict=True)) if name.casefold() in map(str.casefold, both)]
    if not matches:
        check_choice("class", name, names)
    if len(matches) > 1:
        raise ValueError(f"The classes {matches} are all called {name!r}. Give the index.")
    return matches[0]
