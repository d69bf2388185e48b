"""Which split a user meant, from the names of folders, files, columns and cells."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from subreg_lib.data.files import by_tail, tails
from subreg_lib.data.text import read_text

# In the order in which they decide a name with several: train_val is for training, and test-dev for testing.
WORDS = {
    "train": "train training trainval trn",
    "test": "test testing tst holdout heldout",
    "val": "val valid validation validate dev eval evaluation",
}
SPLITS = {word: split for split, words in WORDS.items() for word in words.split()}
RANKS = {"train": 0, "val": 1, "test": 2}  # a picture that is in several splits belongs to the highest
NOUNS = "set|dataset|data|split|images?|imgs?|pictures|photos"
FILLER = f"{NOUNS}|is|in|for|flag|public|private|labels|list"


def words(name: str) -> list[str]:
    """Those that tell something: PublicTest, testset and "Test images 2017" all give ["test"]."""
    found = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return [re.sub(f"({NOUNS})$", "", word) for word in found if not re.fullmatch(FILLER, word)]


def split_in(name: str) -> str | None:
    """The split that a name mentions, as seg_train and bullet_train do."""
    found = words(name)
    return next((split for word, split in SPLITS.items() if word in found), None)


def split_named(name: str) -> str | None:
    """The split that a name stands for, with no other word beside it."""
    return split_in(name) if set(words(name)) <= SPLITS.keys() else None


def _split_folders(path: str, tree: dict[str, set[str]], classes: Collection[str], in_split: bool) -> dict[str, str]:
    """Those of a folder's folders that are splits, and not classes with such a name."""
    children = tree[path]
    named = {name: split for name in children if name not in classes and (split := split_in(name))}
    deep = {name for name in named if f"{path}{name}/" in tree}
    if in_split:  # as in seg_train/seg_train/cat
        return named if deep == children else {}
    rest = {name: tuple(word for word in words(name) if word not in SPLITS) for name in named}
    paired = len(set(named.values())) > 1 and (len(deep) > 1 or len(set(rest.values())) < len(rest))
    sure = sorted(name for name in named if paired or not rest[name])
    if sure and len(named) == len(children):
        return named
    # One such folder of pictures is a class, as in bus, car, train, unless it could be the test set of the others.
    if deep & set(sure) or len(sure) > 1 or (sure and named[sure[0]] == "test" and len(children) > 2):
        raise ValueError(
            f"Cannot tell whether {path + sure[0]!r} is a split or a class, since {min(children - named.keys())!r} "
            "beside it is not a split. Move the odd folder away, name the classes in classes=, or use a split column."
        )
    return {}


def by_folder(names: Iterable[str], classes: Collection[str] = ()) -> dict[str, tuple[str | None, list[str]]]:
    """For each folder that holds these pictures: its split if it lies in one, and the other folders on its path."""
    folders, tree = {posixpath.dirname(name) for name in names}, defaultdict(set)
    for folder in folders - {""}:
        path = ""
        for name in folder.split("/"):
            tree[path].add(name)
            path += f"{name}/"
    found: dict[str, tuple[str | None, list[str]]] = {"": (None, [])}
    for path in sorted(tree):
        outer, others = found[path]
        splits = _split_folders(path, tree, classes, outer is not None)
        for name in tree[path]:
            split = splits.get(name, outer) if outer in (None, "train") else outer
            found[f"{path}{name}/"] = split, others if name in splits else [*others, name]
    return {folder: found[folder and f"{folder}/"] for folder in folders}


def by_list(names: Collection[str], files: Iterable[Path]) -> dict[str, str]:
    """Each picture's split, from files such as test.txt. If they list both sides, other pictures are in neither."""
    lists = {file: split for file in files if (split := split_named(file.stem)) and not file.name.startswith(".")}
    pictures = by_tail(names if lists else ())
    listed: dict[str, str] = {}
    for file in sorted(lists, key=lambda file: RANKS[lists[file]]):
        for line in map(str.strip, read_text(file).splitlines()):
            # The name may have other cells beside it, or a label after it, and may have lost its suffix.
            cells = [cell.strip('" ') for cell in re.split(r"[,;\t]", line)]
            options = [line, *(cell for cell in cells if "." in cell), cells[0], line.partition(" ")[0]]
            endings = (tail for name in options for tail in (*tails(f"{name}.jpg"), *tails(name)))
            listed |= dict.fromkeys(next((pictures[tail] for tail in endings if tail in pictures), ()), lists[file])
    kinds = set(listed.values())
    if "train" in kinds and len(kinds) > 1:
        return listed
    return {name: listed.get(name, "test" if "train" in kinds else "train") for name in names}
