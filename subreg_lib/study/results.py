"""A profile's stored results: <model>/seed<n>/<run>/ holds run.json, a CSV for each evaluation, and examples."""

import io
import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from subreg_lib.attribution import paths
from subreg_lib.attribution.explanation import Explanation
from subreg_lib.storage import CHECKOUT, atomic, home, read_json, write_json

type Examples = dict[str, list[Explanation]]  # for each view ("original", "flip", ...), one for each image
PRIVATE = ".private"  # in the name of a file that shows pictures which are not ours to publish
_FORMULA = r"^([=+\-@\t\r'])"


def output_folder(profile: str) -> Path:
    return home() / "out" / profile


def file_name(text: str) -> str:
    return re.sub(r"[^\w.-]|^\.", "_", text)


def clear_if_outdated(folder: Path, record: dict[str, Any]) -> None:
    """Scores of other weights, or made with other settings, must not sit beside a new record."""
    if (folder / "run.json").exists():
        old = read_json(folder / "run.json")
        if any(old.get(key) != record[key] for key in ("weights", "scored_with")):
            shutil.rmtree(folder)


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    with atomic(path) as scratch:
        frame.replace(_FORMULA, r"'\1", regex=True).to_csv(scratch, index=False, float_format="%.5g")


def figure_bytes(figure: Figure, kind: str) -> bytes:
    """A "png", or a "jpg" for a figure with pictures in it. The figure is closed."""
    options = {"optimize": True} | ({"quality": 80, "subsampling": 0} if kind == "jpg" else {})
    figure.savefig(buffer := io.BytesIO(), format=kind, dpi=100, bbox_inches="tight", pil_kwargs=options)
    plt.close(figure)
    return buffer.getvalue()


def write_figure(figure: Figure, path: Path) -> Path:
    with atomic(path) as scratch:
        scratch.write_bytes(figure_bytes(figure, path.suffix[1:]))
    return path


def read_csv(path: Path) -> pd.DataFrame:
    frame = pd.read_csv(path, dtype={"image": str}, keep_default_na=False, na_values=[""])
    return frame.replace("^'", "", regex=True)


@dataclass(frozen=True)
class Results:
    folder: Path
    seeds: frozenset[str] | None = None  # read only these, such as "seed0"

    @classmethod
    def of(cls, profile: str) -> Results:
        """Your own results if you have any for this profile, and otherwise the published ones."""
        for folder in (output_folder(profile) / "results", CHECKOUT / "data" / "results" / profile):
            if any(folder.glob("*/*/*/run.json")):
                return cls(folder)
        raise FileNotFoundError(f"There are no results for {profile} yet. Run: make reproduce PROFILE={profile}")

    def run_folder(self, model: str, seed: int, run: str) -> Path:
        return self.folder / file_name(model) / f"seed{seed}" / run

    def start(self, model: str, seed: int, run: str, record: dict[str, Any]) -> Path:
        """A run's folder, with this record and only the results that belong to it."""
        folder = self.run_folder(model, seed, run)
        clear_if_outdated(folder, record)
        write_json(folder / "run.json", {"model": model, **record})
        return folder

    def models(self) -> list[str]:
        return sorted({read_json(path)["model"] for path in self.folder.glob("*/*/*/run.json")})

    def _is_current(self, folder: Path) -> bool:
        """A run is compared only with the baseline it started from, scored in the same way."""
        record = read_json(folder / "run.json")
        if "start" not in record:
            return True
        path = folder.parent / record["start"] / "run.json"
        start = read_json(path) if path.exists() else {}
        return (start.get("weights"), start.get("scored_with")) == (record["start_weights"], record.get("scored_with"))

    def stale(self) -> list[str]:
        folders = (path.parent for path in sorted(self.folder.glob("*/*/*/run.json")))
        return [folder.relative_to(self.folder).as_posix() for folder in folders if not self._is_current(folder)]

    def _folders(self, model: str, run: str) -> list[Path]:
        found = sorted((self.folder / file_name(model)).glob(f"seed*/{run}/run.json"))
        wanted = (path.parent for path in found if self.seeds is None or path.parents[1].name in self.seeds)
        return list(filter(self._is_current, wanted))

    def minutes(self, model: str, run: str) -> float:
        """The mean time that its training steps took, without those of the run it started from."""
        return np.mean([read_json(folder / "run.json").get("seconds", 0) / 60 for folder in self._folders(model, run)])

    def scores(self, model: str, run: str, evaluation: str) -> pd.DataFrame:
        """One row for each image and seed; empty if that evaluation has not been run."""
        files = [folder / f"{evaluation}.csv" for folder in self._folders(model, run)]
        frames = [read_csv(path).assign(seed=path.parents[1].name) for path in files if path.exists()]
        return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame()

    def examples(self, model: str, run: str, method: str) -> Examples:
        """The first seed's; empty if none are stored."""
        files = [path for folder in self._folders(model, run) for path in folder.glob(f"{method}.*npz")]
        return read_examples(files[0]) if files else {}

    def example_boxes(self, model: str, run: str) -> list[list[list[float]]]:
        return read_json(next(path for folder in self._folders(model, run) for path in folder.glob("example_boxes.*")))

    @property
    def private(self) -> bool:
        return any(self.folder.rglob(f"*{PRIVATE}.*"))


def write_examples(examples: Examples, path: Path) -> None:
    arrays: dict[str, Any] = {}
    index: dict[str, list[dict[str, Any]]] = {}
    for view, explanations in examples.items():
        for number, e in enumerate(explanations):
            fields = vars(e) | {"heatmap": e.heatmap.astype(np.float16), "path": None}
            fields |= {f"path.{name}": value for name, value in (vars(e.path) if e.path else {}).items()}
            arrays |= {f"{view}/{number}/{k}": v for k, v in fields.items() if isinstance(v, np.ndarray)}
            index.setdefault(view, []).append({k: v for k, v in fields.items() if not isinstance(v, np.ndarray)})
    with atomic(path) as scratch:
        np.savez_compressed(scratch, index=json.dumps(index), **arrays)


def read_examples(path: Path) -> Examples:
    with np.load(path, allow_pickle=False) as stored:
        arrays = dict(stored)

    def restore(prefix: str, fields: dict[str, Any]) -> Explanation:
        fields |= {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
        curves = {name.removeprefix("path."): fields.pop(name) for name in list(fields) if name.startswith("path.")}
        restored = {"heatmap": fields["heatmap"].astype(np.float32), "path": paths.Path(**curves) if curves else None}
        return Explanation(**fields | restored)

    index = json.loads(str(arrays["index"]))
    return {view: [restore(f"{view}/{n}/", fields) for n, fields in enumerate(rows)] for view, rows in index.items()}
