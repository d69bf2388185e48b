"""One model's drafted search against plain greedy: speed, quality, overlap figures and scaling.

    python -m tests.benchmarks.drafts ResNet-18 --data photos --images 30

It runs on the GPU if there is one. Each finished measurement is kept, so the same command resumes an interrupted run.
"""

import argparse
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import torch
from timm.data import ImageNetInfo

import subreg_lib as sr
from subreg_lib.attribution.paths import SearchPath
from subreg_lib.models.outputs import scores_in
from subreg_lib.models.preprocessing import cfg_of
from subreg_lib.storage import atomic, digest, home, read_json, write_json
from tests import reference
from tests.benchmarks.measure import DEVICE, HARDWARE, MODELS, PRECISIONS, measure

KINDS = ("exact", "draft")
TRANSFORMS = ["flip", "shift", "zoom", "tilt"]
PARTS = ("quality", "batches", "overlap", "scaling")


def scores(path):
    area = float(path.area[path.stop(sr.Search.threshold)])
    return {"insertion": path.insertion(), "deletion": path.deletion(), "area": area}


class Bench:
    def __init__(self, args):
        self.args, self.name = args, MODELS.get(args.model, args.model)
        zero_shot = any(kind in self.name.partition(":")[2] for kind in ("clip", "siglip"))
        options = {"classes": ImageNetInfo().label_names(), "template": "a photo of a {}"} if zero_shot else {}
        self.model = sr.load_model(self.name, **options)
        self.test = sr.load_dataset(args.data, labels=False).test.spread(args.images)
        self.images = sr.load_batch(self.model, self.test).images.to(DEVICE)
        self.warm = set()

    def stored(self, compute, *key):
        """A measurement is kept for this model, machine and these pictures. Delete the folder to measure again."""
        file = home() / "cache" / "drafts" / f"{digest(self.name, HARDWARE, self.test.fingerprint(), key)}.json"
        if not file.exists():
            write_json(file, compute())
            print(*key, flush=True)
        return read_json(file)

    def timed(self, images, kind, precision):
        explain = partial(sr.explain, self.model, images, search=kind, precision=precision)
        if (key := (len(images), kind, precision)) not in self.warm:  # kernels are built for each new shape
            self.warm.add(key)
            explain(**{"threshold": 0, "early_stop": True} if DEVICE.type == "cpu" else {})
        return measure(explain)

    def greedy(self, image):
        def plain(views):
            return scores_in(self.model(views), len(views))

        plain.pretrained_cfg, regions = cfg_of(self.model), sr.Search().cut(self.model, image[None])[0]
        with torch.no_grad():
            search = partial(reference.search, plain, image, regions, int(plain(image[None]).argmax()))
        if "greedy" not in self.warm:
            self.warm.add("greedy")
            search(stop_at=0 if DEVICE.type == "cpu" else None)
        seconds, _, (order, kept, removed) = measure(search)
        curves = order, [removed[-1], *kept], [kept[-1], *removed]
        return {"seconds": seconds, **scores(SearchPath(regions.cpu().numpy(), *map(np.array, curves)))}

    def ours(self, image, kind, precision):
        found = self.timed(image[None], kind, precision)
        return {"seconds": found.seconds, **scores(found.result[0].path)}

    def quality(self):
        """Each picture alone, the searches taking turns. A change is from greedy's, with its 95% interval."""
        rows = []
        for i, image in enumerate(self.images):
            rows.append(self.stored(partial(self.greedy, image), i, "greedy") | {"search": "greedy", "precision": ""})
            for kind in KINDS if DEVICE.type == "cuda" else KINDS[1:]:  # on a CPU, exact is nearly as dear as greedy
                for precision in self.args.precision:
                    found = self.stored(partial(self.ours, image, kind, precision), i, kind, precision)
                    rows.append(found | {"search": kind, "precision": precision})
        groups = dict(iter(pd.DataFrame(rows).groupby(["search", "precision"], sort=False)))
        greedy = groups["greedy", ""].reset_index()
        for (kind, precision), own in groups.items():
            found = {"search": kind, "precision": precision or "float32", "images": len(own)}
            found |= {"seconds": own.seconds.mean(), "speedup": greedy.seconds.sum() / own.seconds.sum()}
            found["of_greedys_insertion"] = own.insertion.sum() / greedy.insertion.sum()
            for name in ("insertion", "deletion", "area"):
                change = own.reset_index()[name] - greedy[name]
                found |= {name: own[name].mean(), f"{name}_change": change.mean(), f"{name}_ci95": 1.96 * change.sem()}
            yield found

    def batches(self):
        """All the pictures in one call, which a GPU needs to be busy."""

        def run(kind, precision):
            found = self.timed(self.images, kind, precision)
            return {"seconds_an_image": found.seconds / len(self.images), "peak_gb": found.peak_gb}

        for precision in self.args.precision:
            for kind in KINDS:
                found = self.stored(partial(run, kind, precision), "batch", kind, precision)
                yield {"search": kind, "precision": precision, "batch": len(self.images), **found}

    def overlap(self):
        """How far the stability figures move when the drafted search measures them. `evaluate` keeps its own rows."""
        evaluate = partial(sr.evaluate, self.model, self.test, metrics=["overlap"], transforms=TRANSFORMS, workers=0)
        for precision in self.args.precision:
            rows = {kind: evaluate(search=kind, precision=precision) for kind in KINDS}
            table = sr.compare(rows, [name for name in rows["exact"] if name.endswith("iou") or name == "area"])
            yield from table.reset_index().assign(precision=precision).to_dict("records")

    def scaling(self):
        def run(count, precision):
            many = replace(self.test, records=[self.test.records[i % len(self.test)] for i in range(count)])
            options = {"search": "draft", "precision": precision, "metrics": ["faithfulness"], "cache": False}
            found = measure(partial(sr.evaluate, self.model, many, workers=0, **options))
            return {"seconds_an_image": found.seconds / count, "peak_gb": found.peak_gb}

        for precision in self.args.precision:
            for count in self.args.counts:
                found = self.stored(partial(run, count, precision), "scaling", count, precision)
                yield {"images": count, "precision": precision, **found}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help=f"one of {', '.join(MODELS)}, or any name that sr.load_model takes")
    parser.add_argument("--data", required=True, help="a folder of photographs")
    parser.add_argument("--images", type=int, default=30)
    parser.add_argument("--precision", nargs="+", choices=["float32", "bfloat16"], default=PRECISIONS)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--counts", nargs="+", type=int, default=[10, 100, 1000], help="of pictures, for scaling")
    args = parser.parse_args(argv)
    bench, stem = Bench(args), "".join(c if c.isalnum() else "_" for c in args.model.lower())
    for part in args.only:
        table = pd.DataFrame(getattr(bench, part)()).assign(model=args.model, hardware=HARDWARE)
        with atomic(home() / "out" / "benchmark" / f"drafts_{stem}_{part}.csv") as scratch:
            table.to_csv(scratch, index=False, float_format="%.5g")
        print(table.to_string(index=False, float_format="{:.3f}".format), flush=True)


if __name__ == "__main__":
    main()
