"""A CSV file that lists pictures, with optional labels, splits and boxes. What could mean two things is refused."""

import csv
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from subreg_lib.data.annotations import FLAGS, Box, as_box, as_frame
from subreg_lib.data.entries import NUMBER, Entry, assemble, without_copies
from subreg_lib.data.files import finder
from subreg_lib.data.images import Dataset
from subreg_lib.data.splits import by_folder, split_in, split_named
from subreg_lib.data.text import read_text

SUFFIXES = (".csv", ".tsv")
DELIMITERS = ",;\t|"
HEADER_WITHIN = 30  # lines
# Headers are compared by their letters and digits, in lower case.
HEADERS = {
    "path": "path file filename filepath image imagepath imagename imagefile img imgpath",
    "label": "label labels class classname category target",
    "x0": "x0 xmin left",
    "y0": "y0 ymin top",
    "x1": "xmax right",
    "y1": "ymax bottom",
    "x": "x",
    "y": "y",
    "width": "width w",
    "height": "height h",
}
SPLIT_HEADER = r"(.*_)?(split|subset|set|partition|usage|k?fold|cv)s?(_?(id|name|\d+))?"
CORNERS, EXTENT = ("x0", "y0", "x1", "y1"), ("x", "y", "width", "height")


def _roles(cells: list[str]) -> list[str | None]:
    names = [re.sub(r"[\W_]", "", cell.casefold()) for cell in cells]
    roles = {name: role for role, known in HEADERS.items() for name in known.split()}
    # x1 is the right edge beside x0, and the left edge beside x2.
    roles |= dict(zip(("x1", "y1", "x2", "y2"), CORNERS, strict=True)) if "x2" in names else {"x1": "x1", "y1": "y1"}
    return [roles.get(name) for name in names]


def _check_header(cells: list[str], roles: list[str | None], splits: list[int]) -> None:
    for role in HEADERS:
        if len(same := [cell for cell, own in zip(cells, roles, strict=True) if own == role]) > 1:
            raise ValueError(f"the columns {same[0]!r} and {same[1]!r} could both be the {role}. Rename one")
    unknown = [cell for i, cell in enumerate(cells) if cell and not roles[i] and i not in splits]
    if unknown and "label" not in roles:
        raise ValueError(f"no column is called label. Rename {unknown[0]!r} if it is that, or else remove it")
    placed = {*CORNERS, "x", "y"} & set(roles)
    whole = placed == set(CORNERS) or (placed == {"x", "y"} and set(EXTENT) <= set(roles))
    if (placed and not whole) or (
        not placed and re.search(r"(?im)box|^[xy].?cent|cent.*[xy]$|^cx$", "\n".join(unknown))
    ):
        raise ValueError("a box needs the columns xmin, ymin, xmax, ymax, or else x, y, width, height")


def _rows(lines: list[str]) -> Iterator[tuple[int, list[str]]]:
    """Line numbers and cells, from the header on. That is the line with a path column and the most known names."""
    headers = {}
    for (start, line), delimiter in product(enumerate(lines[:HEADER_WITHIN]), DELIMITERS):
        if "path" in (roles := _roles(line.split(delimiter))):
            headers[start, delimiter] = sum(map(bool, roles)), len(roles)
    if not headers:
        raise ValueError("there is no header with a column called path, file, filename or image")
    start, delimiter = max(headers, key=headers.__getitem__)
    tidy = (re.sub(rf'" +(?=[{delimiter}]|$)', '"', line) + "\n" for line in lines[start:])  # or strict refuses them
    reader, number = csv.reader(tidy, delimiter=delimiter, skipinitialspace=True, strict=True), start + 1
    try:
        for cells in reader:
            # Two stray quotes make one valid cell of all the rows between them.
            if any("\n" in cell and cell.count(delimiter) >= len(cells) - 1 for cell in cells):
                raise csv.Error("it takes in the next row")
            if any(cells := [cell.strip() for cell in cells]):
                yield number, cells
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {number} has an unclosed or stray quote ({error})") from None


def _split_columns(header: list[str], rows: list[list[str]]) -> dict[int, dict[str, str]]:
    """The columns that give splits, told by their values, each with what its values mean."""
    found: dict[int, dict[str, str]] = {}
    unclear = []
    for column, (name, role) in enumerate(zip(header, _roles(header), strict=True)):
        values = set() if role else {cells[column] for cells in rows}
        meanings = {value: split_in(value) or "" for value in values}
        mentioned, named = set(meanings.values()), set(map(split_named, values))
        flags = any(values) and all(value.lower() in FLAGS for value in values if value)
        titled = re.fullmatch(SPLIT_HEADER, re.sub(r"\W+|(?<=[a-z])(?=[A-Z])", "_", name), re.IGNORECASE)
        telling = titled or "test" in named or {"train", "val"} <= named or {"train", "test"} <= mentioned
        if flags and (split := split_named(name)):
            found[column] = {value: split if FLAGS.get(value.lower()) else f"not {split}" for value in values}
        elif values and "" not in mentioned and (telling or "train" in named or len(mentioned) > 1):
            found[column] = meanings
        elif values and (telling or (flags and split_in(name))):
            odd = min(value for value in values if not meanings[value])
            unclear.append((f"the split {odd!r} in the column {name!r}", "test" in named))
    for what, has_tests in unclear:  # a fold column, say, does no harm beside one that names the test pictures
        if has_tests or not any(set(meaning.values()) - {"train"} for meaning in found.values()):
            raise ValueError(f"{what} is none of train, val and test. Write those, or remove the column")
    return found


def _split(claims: set[str]) -> str:
    """A row that is only said to be "not train" is for testing."""
    left = [split for split in ("train", "test", "val") if f"not {split}" not in claims]
    stated = claims & {"train", "val", "test"}
    if len(stated) > 1 or not left or not stated <= set(left):
        raise ValueError(f"its columns disagree on the split: {', '.join(sorted(claims))}")
    return stated.pop() if stated else left[0]


def _labels(cells: set[str]) -> dict[str, str]:
    """Each label's class. Where all are whole numbers, 3.0 and 3e0 are the class 3."""
    numbers = {cell: number for cell in cells if NUMBER.fullmatch(number := cell.replace(",", "."))}
    if numbers and (rest := cells - numbers.keys()) and all(re.fullmatch(r"(?i)#?n/?an?|null", cell) for cell in rest):
        raise ValueError(f"the label {min(rest)!r} marks a missing number. Fill it in, or remove its rows")
    if len(numbers) < len(cells) or not all(float(text).is_integer() for text in numbers.values()):
        return {cell: cell for cell in cells}
    return {cell: cell if cell.isdecimal() else str(int(float(text))) for cell, text in numbers.items()}


def _number(cell: str, decimal_comma: bool) -> float:
    # 1,234 has two readings, and so has 1.234 in a file that writes decimal commas.
    if re.fullmatch(r"[1-9]\d{0,2}[,.]\d{3}" if decimal_comma else r"[1-9]\d{0,2},\d{3}", cell):
        raise ValueError(f"{cell!r} could hold a decimal mark or a thousands separator. Write it without grouping")
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        raise ValueError(f"a box needs four numbers, and {cell!r} is not one") from None


def _entry(row: dict[str, str], name: str, split: str, decimal_comma: bool) -> Entry:
    if row.get("label") == "":
        raise ValueError("the label is empty. Fill it in, or remove the label column to go without labels")
    if re.search(r"[\x00-\x1f]", row.get("label", "")):
        raise ValueError(f"the label {row['label']!r} holds a line break or another control character")
    columns = CORNERS if "x0" in row else EXTENT if "x" in row else ()
    if not any(row[column] for column in columns):
        return Entry(name, row.get("label"), split)
    a, b, c, d = box = as_box((_number(row[column], decimal_comma) for column in columns), columns == EXTENT)
    # Beside four corners, width and height are the picture's, unless they just repeat the box's.
    frame = as_frame(*(row.get(side) and _number(row[side], decimal_comma) for side in ("width", "height")))
    if columns == EXTENT or (frame and abs(frame[0] - (c - a)) <= 1 and abs(frame[1] - (d - b)) <= 1 and max(a, b) > 1):
        frame = None
    return Entry(name, row.get("label"), split, (box,), frame)


def _merged(rows: list[Entry]) -> Entry:
    """A picture has a row for each of its boxes."""
    for field in ("label", "split"):
        if len(values := list(dict.fromkeys(getattr(row, field) for row in rows))) > 1:
            raise ValueError(f"{rows[0].name} is listed with the {field} {values[0]!r} and with {values[1]!r}")
    boxes: dict[Box, None] = {box: None for row in rows for box in row.boxes if not isinstance(box, str)}
    return rows[0]._replace(boxes=tuple(boxes), frame=next((row.frame for row in rows if row.frame), None))


def read(path: Path, root: Path) -> Dataset:
    if not path.is_file():
        raise FileNotFoundError(f"There is no CSV file at {path}.")
    if path.suffix.lower() not in (*SUFFIXES, ".txt"):
        raise ValueError(f"{path} is neither a folder nor a CSV file. Save a table as CSV; pass COCO's JSON as boxes=.")
    lines, find, where, listed = read_text(path).split("\n"), finder(root), str(path), defaultdict(list)
    try:
        (_, header), *rows = _rows(lines)
        if not rows:
            raise ValueError("it lists no pictures")
        table = [cells + [""] * (len(header) - len(cells)) for _, cells in rows]
        roles, splits = _roles(header), _split_columns(header, table)
        _check_header(header, roles, list(splits))
        labels = _labels({cells[roles.index("label")] for cells in table}) if "label" in roles else {}
        width = max(i for i, cell in enumerate(header) if cell) + 1
        decimal_comma = any(
            "," in cells[i] for cells in table for i, role in enumerate(roles) if role in CORNERS + EXTENT
        )
        for (line, _), cells in zip(rows, table, strict=True):
            where = f"Line {line} of {path}"
            if any(cells[width:]):
                raise ValueError("it has more cells than the header. Put quotes around text that holds the separator")
            row = {
                role: labels[cell] if role == "label" else cell
                for role, cell in zip(roles, cells, strict=False)
                if role
            }
            split = _split({meaning[cells[column]] for column, meaning in splits.items()})
            entry = _entry(row, find(row["path"]), split, decimal_comma)
            listed[entry.name].append(entry)
        where = str(path)
        entries = [_merged(same) for same in listed.values()]
    except ValueError as error:
        raise ValueError(f"{where}: {error}.") from None
    if labels and not splits:  # the pictures' folders may tell, or else the name of this file
        near = {name: "/".join(name.split("/")[-3:]) if Path(name).is_absolute() else name for name in listed}
        folders, whole = by_folder(near.values(), set(labels.values())), split_named(path.stem) or "train"
        entries = [entry._replace(split=folders[posixpath.dirname(near[entry.name])][0] or whole) for entry in entries]
    return assemble(root, without_copies(root, entries))
