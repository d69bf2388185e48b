"""A CSV file that lists pictures, with optional labels, splits and boxes. What could mean two things is refused."""

import csv
import io
import os
import posixpath
import re
import unicodedata
from collections.abc import Callable, Iterator
from functools import cache
from itertools import product
from pathlib import Path

from subreg_lib.data.annotations import Box, as_box, as_frame, folded
from subreg_lib.data.entries import SPLITS, Entry, assemble
from subreg_lib.data.images import Dataset

SUFFIXES = (".csv", ".tsv")
DELIMITERS = ",;\t|"
HEADER_WITHIN = 30  # lines
# Headers are compared by their letters and digits, in lower case.
HEADERS = {
    "path": "path file filename filepath image imagepath imagename imagefile img imgpath",
    "label": "label labels class classname category target",
    "split": "split subset set",
    "x0": "x0 xmin left",
    "y0": "y0 ymin top",
    "x1": "xmax right",
    "y1": "ymax bottom",
    "x": "x",
    "y": "y",
    "width": "width w",
    "height": "height h",
}
CORNERS, EXTENT = ("x0", "y0", "x1", "y1"), ("x", "y", "width", "height")


def _roles(cells: list[str]) -> list[str | None]:
    names = [re.sub(r"[\W_]", "", cell.casefold()) for cell in cells]
    roles = {name: role for role, known in HEADERS.items() for name in known.split()}
    # x1 is the right edge beside x0, and the left edge beside x2.
    roles |= dict(zip(("x1", "y1", "x2", "y2"), CORNERS, strict=True)) if "x2" in names else {"x1": "x1", "y1": "y1"}
    return [roles.get(name) for name in names]


def _check_header(cells: list[str], roles: list[str | None]) -> None:
    for role in HEADERS:
        if len(same := [cell for cell, own in zip(cells, roles, strict=True) if own == role]) > 1:
            raise ValueError(f"the columns {same[0]!r} and {same[1]!r} could both be the {role}. Rename one")
    unknown = [cell for cell, role in zip(cells, roles, strict=True) if cell and not role]
    if unknown and "label" not in roles:
        raise ValueError(f"no column is called label. Rename {unknown[0]!r} if it is that, or else remove it")
    placed = {*CORNERS, "x", "y"} & set(roles)
    whole = placed == set(CORNERS) or (placed == {"x", "y"} and set(EXTENT) <= set(roles))
    if (placed and not whole) or (not placed and any("box" in cell.casefold() for cell in unknown)):
        raise ValueError("a box needs the columns xmin, ymin, xmax, ymax, or else x, y, width, height")


def _rows(text: str) -> Iterator[tuple[int, list[str]]]:
    """Line numbers and cells, from the header on. That is the line with a path column and the most known names."""
    lines = io.StringIO(text, newline="").readlines()
    headers = {}
    for start, delimiter in product(range(len(lines))[:HEADER_WITHIN], DELIMITERS):
        if "path" in (
            roles := _roles(next(csv.reader([lines[start]], delimiter=delimiter, skipinitialspace=True), []))
        ):
            headers[start, delimiter] = sum(map(bool, roles))
    if not headers:
        raise ValueError("there is no header with a column called path, file, filename or image")
    start, delimiter = max(headers, key=headers.__getitem__)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        if any(cells := [unicodedata.normalize("NFC", cell).strip() for cell in cells]):
            yield start + reader.line_num, cells


def _finder(root: Path) -> Callable[[str], str]:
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


def _number(cell: str, decimal_comma: bool) -> float:
    # 1,234 has two readings, and so has 1.234 in a file that writes decimal commas.
    if re.fullmatch(r"[1-9]\d{0,2}[,.]\d{3}" if decimal_comma else r"[1-9]\d{0,2},\d{3}", cell):
        raise ValueError(f"{cell!r} could hold a decimal mark or a thousands separator. Write it without grouping")
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        raise ValueError(f"a box needs four numbers, and {cell!r} is not one") from None


def _entry(row: dict[str, str], name: str, decimal_comma: bool) -> Entry:
    if row.get("label") == "":
        raise ValueError("the label is empty. Fill it in, or remove the label column to go without labels")
    if re.search(r"[\x00-\x1f]", row.get("label", "")):
        raise ValueError(f"the label {row['label']!r} holds a line break or another control character")
    if (split := SPLITS.get(row.get("split", "train").lower())) is None:
        raise ValueError(f"the split {row['split']!r} is none of train, val and test")
    columns = CORNERS if "x0" in row else EXTENT if "x" in row else ()
    if not any(row[column] for column in columns):
        return Entry(name, row.get("label"), split)
    a, b, c, d = (_number(row[column], decimal_comma) for column in columns)
    if 0 < max(a, b, c, d) <= 1:
        raise ValueError("the box looks like shares of the picture's size. Give it in pixels")
    if columns == EXTENT:
        return Entry(name, row.get("label"), split, (as_box((a, b, a + c, b + d)),))
    # Beside four corners, width and height are the picture's, unless they just repeat the box's.
    frame = as_frame(*(row.get(side) and _number(row[side], decimal_comma) for side in ("width", "height")))
    if frame and abs(frame[0] - (c - a)) <= 1 and abs(frame[1] - (d - b)) <= 1 and max(a, b) > 1:
        frame = None
    return Entry(name, row.get("label"), split, (as_box((a, b, c, d)),), frame)


def _merged(first: Entry, again: Entry) -> Entry:
    """A picture has a row for each of its boxes."""
    for field in ("label", "split"):
        if (a := getattr(first, field)) != (b := getattr(again, field)):
            raise ValueError(f"{first.name} is listed with the {field} {a!r} and with {b!r}")
    boxes: list[Box] = [box for entry in (first, again) for box in entry.boxes if not isinstance(box, str)]
    return first._replace(boxes=tuple(dict.fromkeys(boxes)), frame=first.frame or again.frame)


def read(path: Path, root: Path) -> Dataset:
    if not path.is_file():
        raise FileNotFoundError(f"There is no CSV file at {path}.")
    if path.suffix.lower() not in (*SUFFIXES, ".txt"):
        raise ValueError(f"{path} is neither a folder nor a CSV file. Save a table as CSV; pass COCO's JSON as boxes=.")
    entries: dict[str, Entry] = {}
    find, where = _finder(root), str(path)
    try:
        (_, header), *rows = _rows(path.read_bytes().decode("utf-8-sig"))
        _check_header(header, roles := _roles(header))
        named = max(i for i, cell in enumerate(header) if cell) + 1
        numbers = [i for i, role in enumerate(roles) if role in CORNERS + EXTENT]
        decimal_comma = any("," in cells[i] for _, cells in rows for i in numbers if i < len(cells))
        for line, cells in rows:
            where = f"Line {line} of {path}"
            if any(cells[named:]):
                raise ValueError("it has more cells than the header. Put quotes around text that holds the separator")
            row = {role: cell for role, cell in zip(roles, cells + [""] * len(roles), strict=False) if role}
            entry = _entry(row, find(row["path"]), decimal_comma)
            entries[entry.name] = _merged(entries.get(entry.name, entry), entry)
        if not entries:
            raise ValueError("it lists no pictures")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it again as 'CSV UTF-8'.") from None
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{where}: {error}.") from None
    labels = {entry.label or "" for entry in entries.values()}
    # Numbers are positions in a head, where 2 comes before 10.
    return assemble(root, list(entries.values()), sorted(labels, key=int) if all(map(str.isdecimal, labels)) else None)
