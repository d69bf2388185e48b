"""What a user waits for, from a script, the explorer and `make`, with default settings and nothing stored."""

import os
import subprocess
import sys
from functools import partial
from tempfile import TemporaryDirectory

import skimage.data

import subreg_lib as sr
from subreg_lib.data.demo import draw_dataset
from subreg_lib.storage import CHECKOUT
from tests.benchmarks.drafts import TRANSFORMS
from tests.benchmarks.measure import DEIT, MODELS, PRECISIONS, Measured, load, measure, row
lazy from subreg_lib.study import Explorer

LOAD = f"import subreg_lib as sr; model = sr.load_model({MODELS[DEIT]!r})"
COMMANDS = {
    "script: import and load_model": [sys.executable, "-c", LOAD],
    "script: the same, and explain": [
        sys.executable,
        "-c",
        f"{LOAD}; import skimage; sr.explain(model, skimage.data.cat())",
    ],
    "make reproduce, the tour": ["make", "reproduce", "NOTEBOOKS=00", "DATA="],  # not `make bench`'s photographs
}


def _row(operation, found, pictures=1):
    return row(operation, DEIT, pictures, PRECISIONS[-1], Measured(found.seconds, None))


def _command(words):
    with TemporaryDirectory() as empty:
        options = {"cwd": CHECKOUT, "env": os.environ | {"SUBREG_HOME": empty}, "stdout": subprocess.DEVNULL}
        return measure(partial(subprocess.run, words, check=True, **options))


def interfaces(folder, images):
    for operation, words in COMMANDS.items():
        yield _row(operation, _command(words))
    model, cat, birds = load(DEIT), skimage.data.cat(), sr.load_dataset("smoke", labels=False)
    explorer = Explorer({DEIT: model}, {"cat": cat})
    yield _row("explorer: move the slider", measure(partial(setattr, explorer.picks, "value", 30)))
    yield _row("explorer: choose a zoom", measure(partial(setattr, explorer.choices["transform"], "value", "zoom")))
    evaluate = partial(sr.evaluate, model, birds.test, 2, search="draft", transforms=TRANSFORMS, cache=False)
    yield _row("evaluate under four transforms, drafted", measure(evaluate), 2)
    audit = ["make", "audit", f"DATA={draw_dataset('smoke')}", "OPTIONS={img_size: 128}"]
    yield _row("make audit at 128 px", _command(audit), len(birds.train) + len(birds.val) + len(birds.test))
