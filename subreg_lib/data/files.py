"""Finding files on disk."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path

from subreg_lib.data.annotations import folded


def file_names(folder: Path) -> list[str]:
    """The files at any depth, as relative paths, without hidden ones. Links are followed, but not round a loop."""
    seen: dict[str, str] = {}

    def walk(prefix: str, above: list[str]) -> Iterator[str]:
        for entry in list(os.scandir(folder / prefix)):
            real = os.path.realpath(entry) if entry.is_symlink() else os.path.join(above[-1], entry.name)
            loops = entry.is_symlink() and any(Path(parent).is_relative_to(real) for parent in above)
            if loops or entry.name.startswith("."):
                continue
            name = prefix + entry.name
            if seen.setdefault(real, name) != name:
                raise ValueError(f"A link makes {seen[real]} and {name} in {folder} the same thing. Remove one.")
            yield from walk(f"{name}/", [*above, real]) if os.path.isdir(real) else [name]

    return sorted(walk("", [os.path.realpath(folder)])) if folder.is_dir() else []


def tails(name: str) -> list[str]:
    """The endings of a path without its suffix, longest first: a/b/1, b/1 and 1."""
    parts = posixpath.splitext(folded(name).replace("\\", "/"))[0].split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def by_tail(names: Iterable[str]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for name in names:
        for tail in tails(name):
            found[tail].append(name)
    return found


def finder(root: Path) -> Callable[[str], str]:
    """Gives a listed path as it is spelt on disk, since Windows and macOS let letter case and accents differ."""

    @cache
    def contents(folder: Path) -> dict[str, str | None]:
        found: dict[str, str | None] = {}
        for name in os.listdir(folder) if folder.is_dir() else ():
            found[folded(name)] = None if folded(name) in found else name
        return found

    def find(listed: str) -> str:
        path = root
        for part in Path(posixpath.normpath(listed.replace("\\", "/"))).parts:
            path /= part if os.path.exists(path / part) else contents(path).get(folded(part)) or part
        if not os.path.isfile(path):
            raise ValueError(f"there is no picture {listed!r} in {root}. If the paths start elsewhere, pass root=")
        return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()

    return find
