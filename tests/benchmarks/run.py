"""Time, peak memory and quality of every public operation, on a CPU or a GPU. Start it with `make bench`."""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pandas as pd
from matplotlib.figure import Figure

from subreg_lib.storage import atomic, home
from tests.benchmarks import operations, projection, searches, smoothing
from tests.benchmarks.measure import DEVICE, HARDWARE, PRECISIONS

QUICK = [searches.search, searches.quality, searches.fine_grid, searches.ranking, operations.cams]
QUICK += [operations.attention_maps, operations.losses, operations.workflow, operations.scaling, projection.projection]
SLOW = [operations.compiled, searches.memory, searches.search_vit_b, searches.quality_vit_b]
SLOW += [smoothing.smoothing, smoothing.smoothing_speed]
SECTIONS = {section.__name__: section for section in QUICK + SLOW}


def run_section(name, folder, images):
    rows = []
    for found in SECTIONS[name](folder, images):
        print(*(f"{v:.3g}" if isinstance(v, float) else v for v in found.values()), sep=" | ", flush=True)
        rows.append(found | {"hardware": HARDWARE})
        with atomic(home() / "out" / "benchmark" / f"{name}.csv") as scratch:
            pd.DataFrame(rows).to_csv(scratch, index=False, float_format="%.5g")


def plot(folder):
    """Each order's Insertion and Deletion, as paired changes from greedy's, against its speed."""
    stored = {path.stem: pd.read_csv(path) for path in folder.glob("*.csv")}
    figure = Figure((8.5, 3.3), layout="constrained")
    panels = dict(zip(("insertion", "deletion"), figure.subplots(1, 2, sharex=True), strict=True))
    for suffix, colour in (("", "C0"), ("_vit_b", "C1")):
        if not {f"search{suffix}", f"quality{suffix}"} <= stored.keys():
            continue
        times, scores = stored[f"search{suffix}"], stored[f"quality{suffix}"]
        for metric, axes in panels.items():
            table = scores.pivot(index="image", columns="order", values=metric)
            for one in times.sort_values("batch").groupby(["operation", "precision"]).tail(1).itertuples():
                drafted = one.operation.startswith("draft")
                # Exact float32 is the greedy order.
                order = f"draft, {one.precision}" if drafted else "greedy" * (one.precision == "float32")
                if order in table:
                    change = table[order] - table.greedy
                    label = f"{one.model}, {one.operation.split()[0]}, {one.precision} (n = {len(change)})"
                    style = {"color": colour, "fmt": "oD"[one.precision != "float32"] if drafted else "s", "capsize": 3}
                    axes.errorbar(one.speedup, change.mean(), change.sem(), label=label, **style)
    for (metric, axes), better in zip(panels.items(), ("higher", "lower"), strict=True):
        axes.axhline(0, color="grey", linewidth=0.8)
        axes.set(title=f"{metric.title()} ({better} is better)", xlabel="times faster than the plain transcription")
        axes.set(ylabel="change from greedy ± s.e.", xlim=(0, None))
    if axes.containers:
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
        figure.savefig(folder / "speed_quality.png", dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a folder of photographs; by default, scikit-image's")
    parser.add_argument("--images", type=int, default=2, help="how many to search")
    parser.add_argument("--only", nargs="*", choices=SECTIONS, help="by default all; on a CPU, all but the slowest")
    args = parser.parse_args()
    print(f"{HARDWARE}; precisions: {', '.join(PRECISIONS)} (bfloat16 is timed only where it is native)", flush=True)
    for name in args.only or [section.__name__ for section in QUICK + SLOW * (DEVICE.type == "cuda")]:
        # A process each, so that one's memory does not count against the next.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            fresh.submit(run_section, name, args.data, args.images).result()
    plot(home() / "out" / "benchmark")
    print(f"Written to {home() / 'out' / 'benchmark'}")


if __name__ == "__main__":
    main()
