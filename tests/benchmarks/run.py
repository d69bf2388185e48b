"""Time, peak memory and quality of every public operation, on a CPU or a GPU. Start it with `make bench`."""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pandas as pd

from subreg_lib.storage import atomic, home
from tests.benchmarks import interfaces, operations, projection, searches, smoothing
from tests.benchmarks.measure import DEVICE, HARDWARE, PRECISIONS

QUICK = [searches.search, searches.quality, searches.exact, searches.fine_grid, searches.ranking]
QUICK += [operations.cams, operations.attention_maps, operations.losses, operations.workflow, operations.scaling]
QUICK += [projection.projection]
SLOW = [operations.compiled, searches.memory, searches.search_vit_b, searches.quality_vit_b]
SLOW += [smoothing.smoothing, smoothing.smoothing_speed]
SECTIONS = {section.__name__: section for section in [*QUICK, *SLOW, interfaces.interfaces]}  # which needs Jupyter


def run_section(name, folder, images):
    rows = []
    for found in SECTIONS[name](folder, images):
        print(*(f"{v:.3g}" if isinstance(v, float) else v for v in found.values()), sep=" | ", flush=True)
        rows.append(found | {"hardware": HARDWARE})
        with atomic(home() / "out" / "benchmark" / f"{name}.csv") as scratch:
            pd.DataFrame(rows).to_csv(scratch, index=False, float_format="%.5g")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a folder of photographs; by default, scikit-image's")
    parser.add_argument("--images", type=int, default=2, help="how many to search")
    parser.add_argument("--only", nargs="*", choices=SECTIONS, help="by default all but interfaces; on a CPU, fewer")
    args = parser.parse_args()
    print(f"{HARDWARE}; precisions: {', '.join(PRECISIONS)} (bfloat16 is timed only where it is native)", flush=True)
    for name in args.only or [section.__name__ for section in QUICK + SLOW * (DEVICE.type == "cuda")]:
        # A process each, so that one's memory does not count against the next.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            fresh.submit(run_section, name, args.data, args.images).result()
    print(f"Written to {home() / 'out' / 'benchmark'}")


if __name__ == "__main__":
    main()
