"""A profile's stored results: <model>/seed<n>/<run>/ holds run.json, a CSV for each evaluation, and examples."""

import json
import re
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from subreg_lib import parallel
from subreg_lib.attribution.explanation import Explanation
from subreg_lib.runs import SCHEDULE
from subreg_lib.storage import CHECKOUT, atomic, home, read_json, write_json

type Examples = dict[str, list[Explanation]]  # for each view ("original", "flip", ...), one for each image
PRIVATE = ".private"  # in the name of a file that shows pictures which are not ours to publish


def output_folder(profile: str) -> Path:
    return home() / "out" / profile


def file_name(text: str) -> str:
    return re.sub(r"[^\w.-]|^\.", "_", text)


def as_csv(frame: pd.DataFrame) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    safe = frame.replace(r"^([=+\-@\t\r'])", r"'\1", regex=True)
    return safe.to_csv(index=False, float_format="%.5g", lineterminator="\n")


def read_rows(path: Path) -> pd.DataFrame:
    frame = pd.read_csv(path, dtype={"image": str}, keep_default_na=False, na_values=[""])
    return frame.replace("^'", "", regex=True)


def write_rows(rows: pd.DataFrame, path: Path) -> None:
    content = as_csv(rows).encode()
    if path.exists() and path.read_bytes() != content:
        set_aside(path)
    with atomic(path) as scratch:
        scratch.write_bytes(content)


def set_aside(path: Path) -> None:
    """Results that are replaced are kept, under out/replaced/<time>/."""
    target = output_folder("replaced").joinpath(str(time.time_ns()), *path.parts[-4:])
    target.parent.mkdir(parents=True)
    shutil.move(path, target)


def make_way(folder: Path, record: dict[str, Any]) -> None:
    """Rows of other weights, or measured with other settings, must not sit beside a new record."""
    old = read_json(folder / "run.json") if (folder / "run.json").exists() else record
    if any(old.get(key) != record[key] for key in ("weights", "scored_with")):
        set_aside(folder)


@dataclass(frozen=True)
class Results:
    folder: Path

    @classmethod
    def of(cls, profile: str) -> Results:
        """Your own results if you have any for this profile, and otherwise the published ones."""
        for folder in (output_folder(profile) / "results", CHECKOUT / "data" / "results" / profile):
            if any(folder.glob("*/*/*/*.csv")):
                return cls(folder)
        raise FileNotFoundError(f"There are no results for {profile} yet. Run: make reproduce PROFILE={profile}")

    def open(self, model: str, seed: int, run: str, record: dict[str, Any]) -> Path:
        """A run's folder, with this record and only the results that belong to it."""
        folder = self.folder / file_name(model) / f"seed{seed}" / file_name(run)
        if parallel.rank() == 0:
            make_way(folder, record)
            write_json(folder / "run.json", record)
        return folder

    def models(self) -> list[str]:
        return sorted({read_json(path)["model"] for path in self.folder.glob("*/*/*/run.json")})

    def stale(self) -> list[str]:
        """The runs that are left out, because their baseline has changed or was measured in another way."""
        paths = sorted(self.folder.glob("*/*/*/run.json"))
        return [path.parent.relative_to(self.folder).as_posix() for path in paths if not _chain(path.parent)]

    def records(self, model: str, run: str) -> dict[Path, list[dict[str, Any]]]:
        """Each seed's folder, with its record and that of the run it started from."""
        paths = sorted((self.folder / file_name(model)).glob(f"seed*/{run}/run.json"))
        return {path.parent: chain for path in paths if (chain := _chain(path.parent))}

    def rows(self, model: str, run: str, evaluation: str) -> pd.DataFrame:
        """One for each image and seed; none if that evaluation has not been run."""
        files = [folder / f"{evaluation}.csv" for folder in self.records(model, run)]
        frames = [read_rows(path).assign(seed=path.parents[1].name) for path in files if path.exists()]
        return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(columns=["image", "seed"])

    def unequal_seeds(self, model: str, run: str, control: str) -> set[str]:
        """Where both trained on from a baseline, or only the control did, but not equally long on one schedule."""
        ours, theirs = ({f.parent.name: c for f, c in self.records(model, name).items()} for name in (run, control))
        trained = [seed for seed in ours.keys() & theirs if "config" in ours[seed][0].keys() & theirs[seed][0]]
        return {seed for seed in trained if len(theirs[seed]) > 1 and _effort(ours[seed]) != _effort(theirs[seed])}

    def examples(self, model: str, run: str, method: str) -> tuple[Examples, list[Any]]:
        """The first seed's, and their boxes; empty if none are stored."""
        for file in (path for folder in self.records(model, run) for path in folder.glob(f"{method}.*npz")):
            with np.load(file, allow_pickle=False) as stored:
                index, arrays = json.loads(str(stored["index"])), dict(stored)
            found: Examples = {view: [] for view in index}
            for view, prefix, plain in ((v, f"{v}/{n}/", plain) for v in index for n, plain in enumerate(index[v])):
                own = {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
                found[view].append(Explanation.from_parts(plain, own))
            return found, read_json(next(file.parent.glob("example_boxes.*")))
        return {}, []

    @property
    def private(self) -> bool:
        return any(self.folder.rglob(f"*{PRIVATE}.*"))


def _chain(folder: Path) -> list[dict[str, Any]]:
    """A run's record and its start's. Empty if the stored start is another one, or was measured in another way."""
    record = read_json(folder / "run.json")
    if "start" not in record:
        return [record]
    start = read_json(path) if (path := folder.parent / record["start"] / "run.json").exists() else {}
    same = (start.get("weights"), start.get("scored_with")) == (record["start_weights"], record.get("scored_with"))
    return [record, start] if same else []


def _effort(chain: list[dict[str, Any]]) -> list[Any]:
    return [sum(record["config"]["epochs"] for record in chain), *map(chain[0]["config"].get, sorted(SCHEDULE))]


def write_examples(examples: Examples, boxes: Sequence[Any], folder: Path, method: str, private: str) -> None:
    index = {view: [e.to_parts()[0] for e in found] for view, found in examples.items()}
    arrays: dict[str, Any] = {}
    for prefix, e in ((f"{view}/{n}/", e) for view in examples for n, e in enumerate(examples[view])):
        own = e.to_parts()[1] | {"heatmap": e.heatmap.astype(np.float16)}
        arrays |= {prefix + name: array for name, array in own.items()}
    write_json(folder / f"example_boxes{private}.json", [own.tolist() for own in boxes])
    with atomic(folder / f"{method}{private}.npz") as scratch:
        np.savez_compressed(scratch, index=json.dumps(index), **arrays)
