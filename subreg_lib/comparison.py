"""`sr.compare`: means with 95% intervals, and changes that are paired by image."""

from collections.abc import Mapping, Sequence

import pandas as pd
lazy from scipy import stats

from subreg_lib.checks import check_choice

MIN_IMAGES = 5  # with fewer, an interval would be wider than the metric's range
_NOT_METRICS = ("label", "predicted", "seed")


def compare(rows: Mapping[str, pd.DataFrame], metrics: Sequence[str] | None = None) -> pd.DataFrame:
    """Results of `evaluate` side by side. The first is the control, and `change` is the difference from it.

        compare({"before": rows, "after": later}, ["correct", "stability"])

    There is a row for each metric and name. Everything is computed on the images that all of them have. For several
    seeds, join each name's rows with a `seed` column. `ci95` is the half-width of a 95% interval.
    """
    if (
        not isinstance(rows, Mapping)
        or not rows
        or not all("image" in getattr(r, "columns", ()) for r in rows.values())
    ):
        raise ValueError('compare takes results of sr.evaluate by name: {"before": rows, "after": later}.')
    rows = _on_shared_images(rows)
    control = next(iter(rows.values()))
    numeric = [frame.select_dtypes(["number", "bool", "boolean"]) for frame in rows.values()]
    known = [name for name in numeric[0] if name not in _NOT_METRICS and all(name in frame for frame in numeric)]
    found = {}
    for metric in [metrics] if isinstance(metrics, str) else metrics or known:
        check_choice("metric", metric, known)
        for name, frame in rows.items():
            change = (float("nan"),) * 2 if frame is control else paired_change(frame, control, metric)
            images = frame.image[frame[metric].notna()].nunique()
            found[metric, name] = (*mean_and_interval(frame, metric), *change, images)
    table = pd.DataFrame(found.values(), list(found), ["mean", "ci95", "change", "change_ci95", "images"])
    return table.set_axis(pd.MultiIndex.from_tuples(found, names=["metric", "name"]))


def _keys(*frames: pd.DataFrame) -> list[str]:
    return ["image", "seed"] if all("seed" in frame for frame in frames) else ["image"]


def _on_shared_images(rows: Mapping[str, pd.DataFrame]) -> dict[str, pd.DataFrame]:
    keys = _keys(*rows.values())
    indexed = {name: frame.set_index(keys) for name, frame in rows.items()}
    shared = next(iter(indexed.values())).index
    for name, frame in indexed.items():
        if not frame.index.is_unique:
            raise ValueError(f"{name!r} has an image twice. If those are seeds, give every result a seed column.")
        if (shared := shared.intersection(frame.index)).empty:
            raise ValueError(f"{name!r} has no image in common with the others, so nothing can be paired.")
    return {name: frame.loc[shared].reset_index() for name, frame in indexed.items()}


def mean_and_interval(rows: pd.DataFrame, metric: str) -> tuple[float, float]:
    """The mean, and the half-width of a 95% t interval that treats both images and seeds as samples."""
    grid = rows.assign(value=rows[metric].astype(float), seed=rows.get("seed", 0)).pivot_table("value", "image", "seed")
    by_image, (images, seeds) = grid.mean(axis=1), grid.shape
    if images < MIN_IMAGES:
        return by_image.mean(), float("nan")
    of_images, of_seeds, freedom = by_image.var() / images, 0.0, images - 1.0
    if seeds > 1:  # two-way random effects: the part of the seeds' spread that the images' noise does not explain
        rest = grid.sub(by_image, axis=0)
        noise = (rest - rest.mean()).pow(2).sum().sum() / ((images - 1) * (seeds - 1))
        of_seeds = max(0.0, rest.mean().var() - noise / images) / seeds
    if of_seeds:  # Satterthwaite
        freedom = (of_images + of_seeds) ** 2 / (of_images**2 / (images - 1) + of_seeds**2 / (seeds - 1))
    return by_image.mean(), (of_images + of_seeds) ** 0.5 * stats.t.ppf(0.975, freedom)


def paired_change(rows: pd.DataFrame, control: pd.DataFrame, metric: str) -> tuple[float, float]:
    """The same for the difference, on the images and seeds that both have."""
    keys = _keys(rows, control)
    both = rows[[*keys, metric]].merge(control[[*keys, metric]], on=keys)
    change = both[f"{metric}_x"].astype(float) - both[f"{metric}_y"].astype(float)
    return mean_and_interval(both.assign(change=change), "change")
