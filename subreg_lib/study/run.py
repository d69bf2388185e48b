"""Train and measure a profile's runs without a notebook. Under torchrun, the processes share the work."""

import argparse
from functools import partial

import subreg_lib as sr
from subreg_lib import parallel
from subreg_lib.config import PROFILES, RUNS, plan
from subreg_lib.models.averaging import MirrorAveraged
from subreg_lib.study.notebook import Notebook
from subreg_lib.transforms import MEASURED


def measure_runs(notebook: Notebook, runs: list[str]) -> None:
    for run in runs:
        config, method, start = notebook.config(run), plan(notebook.profile, run)["method"], notebook.start(run)
        model = MirrorAveraged(start) if method == "averaged" else sr.train(start, notebook.data, method, config)
        evaluate = partial(sr.evaluate, model, notebook.data.test, config.search_limit, config=config, shard=True)
        if RUNS[run].get("family") == "long" or run in PROFILES[notebook.profile].get("rivals", ()):
            notebook.store(run, model, transforms=(rows := evaluate(transforms=MEASURED)))  # as notebook 15 does
        else:
            notebook.store(run, model, cams=method != "averaged", smdl=(rows := evaluate()))
        if parallel.rank() == 0:
            print(f"{run}: Stability {rows.stability.mean():.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m subreg_lib.study.run", description=__doc__)
    parser.add_argument("runs", nargs="*", default=["baseline"], help="names from profiles.toml")
    for name, default in {"profile": "demo", "data": None, "model": None, "seed": "0", "settings": ""}.items():
        parser.add_argument(f"--{name}", default=default, help=f"as {name.upper()}= of make reproduce")
    args = parser.parse_args()
    measure_runs(Notebook(args.profile, args.data, args.model, args.seed, args.settings), args.runs)


if __name__ == "__main__":
    main()
