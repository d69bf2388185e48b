"""One model's drafted search against plain greedy: speed, quality, overlap figures and scaling.

    python -m tests.benchmarks.drafts ResNet-18 --data photos --images 30

It runs on the GPU if there is one. Each finished measurement is kept, so the same command resumes an interrupted run.
"""

import argparse
import math
import time
from dataclasses import replace
from functools import cached_property, partial

import pandas as pd
import torch
from timm.data import ImageNetInfo

import subreg_lib as sr
from subreg_lib.comparison import mean_and_interval
from subreg_lib.models.loading import model_digest
from subreg_lib.models.outputs import scores_in
from subreg_lib.models.preprocessing import cfg_of
from subreg_lib.storage import CHECKOUT, atomic, digest, home, read_json, write_json
from tests import reference
from tests.benchmarks.measure import DEVICE, HARDWARE, MODELS, PLAIN, PRECISIONS, load, measure, photographs, row
from tests.benchmarks.ported import as_transformers

KINDS = ("exact", "draft")
TRANSFORMS = ["flip", "shift", "zoom", "tilt"]
PARTS = ("quality", "batches", "overlap", "scaling")
SCORES = ("insertion", "deletion", "area")
BATCH = 5 if DEVICE.type == "cpu" else 64
PORTED = " in transformers"  # after the name of a timm ViT
RETIME = 150  # seconds for which one timing of plain greedy serves
PUBLISHED, LIBRARY = CHECKOUT / "data" / "results" / "benchmark", CHECKOUT / "subreg_lib"
CODE = digest([path.read_text() for part in ("attribution", "models") for path in sorted(LIBRARY.glob(f"{part}/*.py"))])


def scores(e):
    return {"insertion": e.insertion, "deletion": e.deletion, "area": float(e.path.area[len(e.selected)])}


def picture_key(image):
    """Of its pixels as the model takes them, rounded so that every CPU agrees."""
    return digest((100 * image).round().long().tolist())


def plain_seconds(model, image, label, grid=None):
    """Plain greedy does the same passes whatever the image. So one typical step is timed, and scaled by their count."""

    def plain(views):
        return scores_in(model(views), len(views))

    plain.pretrained_cfg, regions = cfg_of(model), sr.Search(grid=grid).cut(model, image[None])[0]
    count = int(regions.max()) + 1
    subsets = [[*range(count // 3), r] for r in range(count // 3, count)]  # the batch that the mean view is run in
    with torch.no_grad():
        step = measure(partial(reference.psi, plain, image, regions, subsets, int(label)))
    return step.seconds * count * (count + 1) / 2 / len(subsets)


def summary(rows):
    """`Bench.quality` as means. A change is from greedy's, with its 95% interval."""
    for (model, search, precision), own in rows.groupby(["model", "search", "precision"], sort=False):
        found = {"model": model, "search": search, "precision": precision, "images": len(own)}
        found |= {"seconds": own.seconds.mean(), "speedup": own.greedy_seconds.sum() / own.seconds.sum()}
        found["of_greedys_insertion"] = own.insertion.sum() / own.greedy_insertion.sum()
        for name in SCORES:
            changes = own.assign(image=own.picture, change=own[name] - own[f"greedy_{name}"])
            change, interval = mean_and_interval(changes, "change")
            found |= {name: own[name].mean(), f"{name}_change": change, f"{name}_ci95": interval}
        yield found


class Bench:
    def __init__(self, name, folder, count, precisions=PRECISIONS, counts=(10, 100, 1000)):
        self.name, self.folder, self.count, self.precisions, self.counts = name, folder, count, precisions, counts
        zero_shot = any(kind in MODELS.get(name, name).partition(":")[2].lower() for kind in ("clip", "siglip"))
        options = {"classes": ImageNetInfo().label_names(), "template": "a photo of a {}"} if zero_shot else {}
        self.model = load(name.removesuffix(PORTED), **options)
        # The embedded texts are left out, since each CPU rounds them its own way.
        self.weights = model_digest(self.model.vision_model if zero_shot else self.model)
        if name.endswith(PORTED):
            self.model = as_transformers(self.model)
        self.warm, self.plain = set(), (math.nan, -math.inf)  # plain greedy's seconds, and when it was timed

    @cached_property
    def photographs(self):
        return photographs(self.model, self.folder, self.count)

    @cached_property
    def test(self):
        return sr.load_dataset(self.folder, labels=False).test.spread(self.count)

    def stored(self, compute, *key):
        """Kept for this model and machine. Delete the folder to measure again."""
        file = home() / "cache" / "drafts" / f"{digest(self.weights, HARDWARE, key)}.json"
        if not file.exists():
            write_json(file, compute())
        return read_json(file)

    def greedy(self, image):
        """Greedy's scores take too long to find twice, so the published ones serve for the same model and picture."""
        key = {"weights": self.weights, "picture": picture_key(image)}
        known = pd.read_csv(PUBLISHED / "greedy.csv", dtype=dict.fromkeys(key, str)).set_index(list(key))
        if (at := tuple(key.values())) in known.index:
            found = known.loc[at, ["precision", *SCORES]].to_dict()
        else:
            fastest = {"precision": self.precisions[-1]}
            exact = partial(sr.explain, self.model, image, search="exact", **fastest)
            found = fastest | self.stored(lambda: scores(exact()), key["picture"], fastest)
        return key | {f"greedy_{name}": value for name, value in found.items()}

    def timed(self, images, labels, kind, precision):
        """The search, with plain greedy timed beside it, so that a drift in the machine's speed hits both alike."""
        pictures = tuple(map(picture_key, images))

        def run():
            explain = partial(sr.explain, self.model, images, search=kind, precision=precision)
            if (key := (len(images), kind, precision)) not in self.warm:  # kernels are built for each new shape
                self.warm.add(key)
                explain(**{"threshold": 0, "early_stop": True} if DEVICE.type == "cpu" else {})
            seconds, peak_gb, found = measure(explain)
            if time.monotonic() > self.plain[1] + RETIME:
                self.plain = plain_seconds(self.model, images[0], labels[0]), time.monotonic()
            theirs = self.plain[0]
            return {"seconds": seconds / len(images), "peak_gb": peak_gb, "greedy_seconds": theirs, **scores(found[0])}

        return self.stored(run, CODE, self.name, pictures, kind, precision)

    def quality(self):
        """A row for each picture, searched alone."""
        for image, label in zip(*self.photographs, strict=True):
            for kind in KINDS if DEVICE.type == "cuda" else KINDS[1:]:  # on a CPU, exact is nearly as dear as greedy
                for precision in self.precisions:
                    found = self.timed(image[None], label[None], kind, precision) | self.greedy(image)
                    yield {"model": self.name, "search": kind, "precision": precision, **found, "random": load.random}

    def batches(self):
        """Several pictures in one call, which a GPU needs to be busy."""
        for precision in self.precisions:
            for kind in KINDS if DEVICE.type == "cuda" else KINDS[1:]:
                parts = zip(*(x.split(BATCH) for x in self.photographs), strict=True)
                runs = pd.DataFrame(self.timed(*part, kind, precision) for part in parts)
                ours, count = runs.agg({"seconds": "mean", "peak_gb": "max"}), len(self.photographs[0])
                against = PLAIN, runs.greedy_seconds.mean(), f"n = {count}"
                yield row(f"{kind} search, an image", self.name, min(BATCH, count), precision, ours, *against)

    def overlap(self):
        """How far the stability figures move when the drafted search measures them. `evaluate` keeps its own rows."""
        evaluate = partial(sr.evaluate, self.model, self.test, metrics=["overlap"], transforms=TRANSFORMS, workers=0)
        for precision in self.precisions:
            rows = {kind: evaluate(search=kind, precision=precision) for kind in KINDS}
            table = sr.compare(rows, [name for name in rows["exact"] if name.endswith("iou") or name == "area"])
            yield from table.reset_index().assign(precision=precision).to_dict("records")

    def scaling(self):
        def run(count, precision):
            many = replace(self.test, records=[self.test.records[i % len(self.test)] for i in range(count)])
            options = {"search": "draft", "precision": precision, "metrics": ["faithfulness"], "cache": False}
            found = measure(partial(sr.evaluate, self.model, many, workers=0, **options))
            return {"seconds_an_image": found.seconds / count, "peak_gb": found.peak_gb}

        fingerprint = self.test.fingerprint()
        for precision in self.precisions:
            for count in self.counts:
                found = self.stored(partial(run, count, precision), CODE, self.name, fingerprint, count, precision)
                yield {"images": count, "precision": precision, **found}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help=f"{', '.join(MODELS)}, 'DeiT-Ti{PORTED}', or a name that sr.load_model takes")
    parser.add_argument("--data", required=True, help="a folder of photographs")
    parser.add_argument("--images", type=int, default=30)
    parser.add_argument("--precision", nargs="+", choices=["float32", "bfloat16"], default=PRECISIONS)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--counts", nargs="+", type=int, default=[10, 100, 1000], help="of pictures, for scaling")
    args = parser.parse_args(argv)
    bench = Bench(args.model, args.data, args.images, args.precision, args.counts)
    stem = "".join(c if c.isalnum() else "_" for c in args.model.lower())
    for part in args.only:
        table = pd.DataFrame(getattr(bench, part)()).assign(model=args.model, hardware=HARDWARE)
        with atomic(home() / "out" / "benchmark" / f"drafts_{stem}_{part}.csv") as scratch:
            table.to_csv(scratch, index=False, float_format="%.5g")
        shown = pd.DataFrame(summary(table)) if part == "quality" else table
        print(shown.to_string(index=False, float_format="{:.3f}".format), flush=True)


if __name__ == "__main__":
    main()
