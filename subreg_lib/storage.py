"""Where files go, what they are named after, and how they are written without leaving half of one."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

CHECKOUT = Path(__file__).resolve().parents[1]


def home() -> Path:
    """The folder for downloads, caches, runs and outputs: $SUBREG_HOME, a checkout's data/, or ~/.subreg."""
    if chosen := os.environ.get("SUBREG_HOME"):
        return Path(chosen).expanduser().resolve()
    return CHECKOUT / "data" if (CHECKOUT / "notebooks/00_tour.ipynb").exists() else Path.home() / ".subreg"


def digest(*parts: Any) -> str:
    """A short, stable name for anything JSON can hold."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once the block has finished."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as scratch:
        scratch.write_text(json.dumps(value, indent=1) + "\n", encoding="utf-8")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
