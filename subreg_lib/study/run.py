"""Train and score a profile's runs without a notebook. Under torchrun, on one machine or many, they share the work."""

import argparse
import json

from subreg_lib import parallel
from subreg_lib.study.notebook import open_study
from subreg_lib.study.study import Study


def _one_step(job: str) -> None:
    """What `Study` asks for when it has several processes."""
    profile, data_dir, shared, name, settings, evaluation = json.loads(job)
    study = Study(profile, data_dir, **shared)
    run = study.train(name, **settings)
    if evaluation:
        study.evaluate(run, **evaluation)


def score_runs(study: Study, names: list[str]) -> None:
    for name in names:
        scores = study.score(run := study.train(name))
        if parallel.is_main_process():
            print(f"{run.label}: Stability {scores.stability.mean():.3f}, in {run.folder}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m subreg_lib.study.run", description=__doc__)
    parser.add_argument("runs", nargs="*", default=["baseline"], help="names from profiles.toml")
    parser.add_argument("--profile", default="demo")
    parser.add_argument("--data", help="your copy of the profile's data set")
    parser.add_argument("--model", help="a timm name; by default the profile's first")
    parser.add_argument("--seed", default="0")
    parser.add_argument("--settings", default="", help="YAML, such as '{epochs: 3}'")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        _one_step(args.job)
    else:
        score_runs(open_study(args.profile, args.data, args.model, args.seed, args.settings), args.runs)
    parallel.join().destroy_process_group()


if __name__ == "__main__":
    main()
