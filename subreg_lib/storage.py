"""Where files go, what they are named after, and how they are written without leaving half of one."""

import hashlib
import json
import os
import shutil
import time
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import batched
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from subreg_lib.progress import progress

CHECKOUT = Path(__file__).resolve().parents[1]
MANY_FILES = 1000
SCRATCH = ".scratch-"


def home() -> Path:
    """The folder for downloads, caches, runs and outputs: $SUBREG_HOME, a checkout's data/, or ~/.subreg."""
    if chosen := os.environ.get("SUBREG_HOME"):
        return Path(chosen).expanduser().resolve()
    return CHECKOUT / "data" if (CHECKOUT / "notebooks/00_tour.ipynb").exists() else Path.home() / ".subreg"


def digest(*parts: Any) -> str:
    """A short, stable name for anything JSON can hold."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def _stamp(path: str) -> tuple[int, int, int] | None:
    with suppress(FileNotFoundError):
        status = os.stat(path)
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return None


def _content(path: str) -> str | None:
    with suppress(FileNotFoundError), open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def files_digest(root: Path, names: Sequence[str]) -> str:
    """Names the files' contents, or their absence. Many files are read only once, until a size or time changes."""
    paths = [os.path.join(root, name) for name in names]
    if len(paths) <= MANY_FILES:
        return digest([_content(path) for path in paths])
    known = home() / "cache" / "contents" / digest(paths, [_stamp(path) for path in paths])
    if known.exists():
        return read_json(known)
    with ThreadPoolExecutor() as pool:
        parts = progress(batched(paths, MANY_FILES, strict=False), "checking files", -(-len(paths) // MANY_FILES))
        contents = digest([digest(list(pool.map(_content, part))) for part in parts])
    with suppress(OSError):  # a read-only home only costs the time again
        write_json(known, contents)
    return contents


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once the block has finished."""
    scratch = path.parent / f"{SCRATCH}{uuid.uuid4().hex}" / path.name  # a folder, since writers leave files too
    try:
        scratch.parent.mkdir(parents=True)
        yield scratch
        scratch.chmod(scratch.parent.stat().st_mode & 0o666)  # what the umask allows: safetensors makes it private
        scratch.replace(path)
    except (OSError, RuntimeError, SafetensorError) as error:  # the last two are how weights report a full disk
        raise OSError(f"Cannot write {path}: {error}. Check that the disk has room, and the folder's rights.") from None
    finally:
        shutil.rmtree(scratch.parent, ignore_errors=True)


def remove_scratch(folder: Path, older_than: float = 3600) -> None:
    """Delete what killed processes left. Anything younger than this many seconds may still be in use."""
    for scratch in folder.glob(f"{SCRATCH}*"):
        with suppress(OSError):
            if time.time() - scratch.stat().st_mtime >= older_than:
                shutil.rmtree(scratch)


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as scratch:
        scratch.write_text(json.dumps(value, indent=1) + "\n", encoding="utf-8")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
