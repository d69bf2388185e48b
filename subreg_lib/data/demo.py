"""The synthetic demo set: toy birds whose species is set by crest, wing and tail, and by nothing else."""

from functools import cache
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import skimage.data
from filelock import FileLock
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter, ImageOps

from subreg_lib.storage import home

VERSION = 1  # raise when the pictures change
SIZES = {"demo": (48, 32), "smoke": (8, 2)}  # training and test pictures of each class
SIDE, OVERSAMPLE = 160, 3

CRESTS = {"red": "#e03a3e", "gold": "#ffc21a"}
WINGS = {"blue": "#2f6fdf", "green": "#22a559"}
TAILS = {"violet": "#9646d2", "orange": "#ff7f1f"}
SPECIES = list(product(CRESTS, WINGS, TAILS))
BODIES = ["#f3ead8", "#c9b79c", "#aab4bd", "#8d7b6a", "#e8d5d0", "#70787f"]
INK = "#2b2623"
PHOTOGRAPHS = ["grass", "gravel", "brick", "coffee", "rocket"]  # these ship inside scikit-image

type Shape = tuple[NDArray[np.complex128], str]  # an outline in the complex plane (y points down), and its colour
_TURN = np.linspace(0, 2 * np.pi, 40)


def _oval(centre: complex, length: float, width: float, angle: float = 0) -> NDArray[np.complex128]:
    return centre + (length * np.cos(_TURN) + 1j * width * np.sin(_TURN)) * np.exp(1j * angle)


def _feather(root: complex, length: float, width: float, angle: float) -> NDArray[np.complex128]:
    """A drop that is pointed at its root."""
    outline = length * (1 - np.cos(_TURN)) / 2 + 1j * width * np.sin(_TURN) * np.sin(_TURN / 2)
    return root + outline * np.exp(1j * angle)


def _bird(rng: Generator, crest: str, wing: str, tail: str) -> list[Shape]:
    """A bird facing right, about two units long, from back to front."""
    body, head = str(rng.choice(BODIES)), 0.45 + rng.uniform(-0.05, 0.1) - 1j * rng.uniform(0.3, 0.45)
    tail_angle, wing_angle = np.pi + rng.uniform(-0.3, 0.5), np.pi + rng.uniform(-0.3, 0.7)
    legs = [(_oval(x + 0.48j, 0.02, 0.17, rng.uniform(-0.2, 0.2)), "#5a4636") for x in (-0.08, 0.14)]
    return [
        *((_feather(-0.35, 0.72, 0.11, tail_angle + fan), TAILS[tail]) for fan in (-0.28, 0.28, 0)),
        *((_feather(head - 0.12j, 0.46, 0.09, -1.85 + fan), CRESTS[crest]) for fan in (-0.45, 0.45, 0)),
        *legs,
        (_oval(0j, 0.55, rng.uniform(0.34, 0.42), -0.2), body),
        (head + np.array([0.2 - 0.09j, rng.uniform(0.42, 0.55) + 0.03j, 0.2 + 0.1j, 0.2 - 0.09j]), "#4a4038"),
        (_oval(head, 0.27, 0.26), body),
        (_oval(head + 0.08 - 0.04j, 0.07, 0.07), "white"),
        (_oval(head + 0.1 - 0.04j, 0.035, 0.035), INK),
        *((_feather(0.24, 0.66 - fan / 2, 0.13, wing_angle - fan), WINGS[wing]) for fan in (0.4, 0.2, 0)),
    ]


def _distractor(rng: Generator) -> list[Shape]:
    """A flower, berries or a loose feather in one of the parts' colours, so that colour alone is not enough."""
    colour = str(rng.choice([*CRESTS.values(), *WINGS.values(), *TAILS.values()]))
    angles = np.arange(6) * np.pi / 3
    kinds: list[list[Shape]] = [
        [*((_feather(0j, 1, 0.35, angle), colour) for angle in angles), (_oval(0j, 0.28, 0.28), "white")],
        [(_oval(0.45 * np.exp(1j * angle), 0.42, 0.42), colour) for angle in angles[::2]],
        [(_feather(-1 + 0j, 2, 0.45, 0), colour), (_oval(-0.3 + 0j, 0.9, 0.01), INK)],
    ]
    return kinds[rng.integers(len(kinds))]


@cache
def _photograph(name: str) -> Image.Image:
    return Image.fromarray(getattr(skimage.data, name)())


def _background(rng: Generator) -> Image.Image:
    photograph = _photograph(str(rng.choice(PHOTOGRAPHS)))
    side = int(rng.uniform(0.35, 0.8) * min(photograph.size))
    left, top = (int(rng.integers(extent - side)) for extent in photograph.size)
    crop = photograph.crop((left, top, left + side, top + side)).resize((SIDE, SIDE))
    if crop.mode == "L":
        dark, light = (tuple(rng.integers(low, low + 50, 3).tolist()) for low in (30, 190))
        crop = ImageOps.colorize(crop, dark, light)
    return crop.filter(ImageFilter.GaussianBlur(rng.uniform(0.4, 1.4))).convert("RGBA")


def _layer(shapes: list[Shape]) -> Image.Image:
    layer = Image.new("RGBA", (SIDE * OVERSAMPLE,) * 2)
    pen = ImageDraw.Draw(layer)
    for outline, colour in shapes:
        points = [(z.real, z.imag) for z in outline * SIDE * OVERSAMPLE]
        pen.polygon(points, fill=colour)
        pen.line(points, fill=INK, width=2)
    return layer.reduce(OVERSAMPLE)


def _place(shapes: list[Shape], pose: complex, centre: complex) -> list[Shape]:
    return [(outline * pose + centre, colour) for outline, colour in shapes]


def draw_scene(label: int, rng: Generator) -> tuple[Image.Image, tuple[int, int, int, int]]:
    """One picture, and the exact box of its bird."""
    clutter: list[Shape] = []
    for _ in range(rng.integers(3, 7)):
        pose = rng.uniform(0.05, 0.08) * np.exp(2j * np.pi * rng.random())
        clutter += _place(_distractor(rng), pose, complex(*rng.uniform(0.05, 0.95, 2)))
    shapes = _bird(rng, *SPECIES[label])
    if rng.random() < 0.5:
        shapes = [(-outline.conj(), colour) for outline, colour in shapes]
    scale = rng.uniform(0.24, 0.36)
    centre = complex(*rng.uniform(1.05 * scale + 0.06, 0.94 - 1.05 * scale, 2))
    bird = _layer(_place(shapes, scale * np.exp(1j * rng.uniform(-0.45, 0.45)), centre))
    scene = Image.alpha_composite(Image.alpha_composite(_background(rng), _layer(clutter)), bird)
    box = bird.getbbox()
    assert box is not None
    return scene.convert("RGB"), box


def draw_dataset(name: str) -> Path:
    """The set's folder, in CUB's layout; drawn on first use."""
    root = home() / "cache" / f"{name}-v{VERSION}"
    root.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{root}.lock"):
        if not root.exists():
            with TemporaryDirectory(dir=root.parent) as scratch:
                _write(Path(scratch) / name, *SIZES[name])
                (Path(scratch) / name).rename(root)
    return root


def _write(root: Path, train: int, test: int) -> None:
    (root / "images").mkdir(parents=True)
    rows: list[tuple[object, ...]] = []
    for label, (in_train, count) in product(range(len(SPECIES)), [(1, train), (0, test)]):
        for index in range(count):
            picture, (x0, y0, x1, y1) = draw_scene(label, np.random.default_rng([label, in_train, index]))
            picture.save(root / "images" / (file := f"{len(rows):04}.png"), compress_level=1)
            rows.append((file, label + 1, f"{x0} {y0} {x1 - x0} {y1 - y0}", in_train))
    columns = ("images", "image_class_labels", "bounding_boxes", "train_test_split")
    tables: dict[str, tuple[object, ...]] = dict(zip(columns, zip(*rows, strict=True), strict=True))
    tables["classes"] = tuple(f"{crest} crest, {wing} wing, {tail} tail" for crest, wing, tail in SPECIES)
    for table, values in tables.items():
        (root / f"{table}.txt").write_text("".join(f"{key} {value}\n" for key, value in enumerate(values, 1)))
