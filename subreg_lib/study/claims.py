"""Each claim of the two papers, and ours, as a paired comparison of stored results."""

from typing import NamedTuple

import pandas as pd

from subreg_lib.config import RUNS
from subreg_lib.study.results import Results
from subreg_lib.study.table import CI, Table, paired_difference
from subreg_lib.study.tables import EXPLAINERS, METRICS, short_name

# The sign that a claim gives the change, and whether it is only that there is no change of the other sign.
KINDS = {"higher": (1, False), "lower": (-1, False), "no lower": (1, True), "no higher": (-1, True)}


class Claim(NamedTuple):
    """`subject` has a `kind` `metric` than `control`. Both are runs, or with no `evaluation` explainers."""

    by: str
    subject: str
    kind: str
    metric: str
    control: str
    evaluation: str | None = "smdl"


CLAIMS = [
    *(Claim("A", "subr", "higher", metric, "continued") for metric in ("Stability", "Insertion", "PG", "EPG")),
    Claim("A", "subr", "higher", "EPG (Grad-ECLIP)", "continued"),
    *(Claim("A", "subr", "lower", metric, "continued") for metric in ("Area", "Deletion")),
    Claim("A", "subr", "no lower", "Accuracy", "continued"),
    *(Claim("A", "subr", "higher", "Stability", run) for run in ("gc", "cgc", "subr_conf", "subr_cons", "subr_colla")),
    Claim("A", "weight_100", "higher", "Stability", "weight_001"),
    *(Claim("B", run, "higher", "Base CH", "baseline", "gradcam") for run in ("vpt_deep", "vpt_shallow", "cgc")),
    *(Claim("B", run, "lower", "Accuracy", "baseline") for run in ("vpt_deep", "vpt_shallow")),
    Claim("B", "vpt_deep", "higher", "Base CH", "vpt_shallow", "gradcam"),
    *(Claim("B", "gradcam", "higher", "Base CH", method, None) for method in ("scorecam", "gradcam++", "rollout")),
    *(Claim("Ours", "mirror", "higher", "Stability", run) for run in ("continued", "masked", "subr", "weight_100")),
    *(Claim("Ours", "mirror", "higher", metric, "subr") for metric in ("Flip IoU", "First-quarter IoU")),
    Claim("Ours", "mirror", "no lower", "Accuracy", "continued"),
    Claim("Ours", "mirror", "no lower", "Insertion", "baseline"),
    Claim("Ours", "mirror", "no higher", "Deletion", "baseline"),
]


def verdict(kind: str, change: float, interval: float) -> str:
    sign, only_no_worse = KINDS[kind]
    if pd.isna(interval):
        return "too few images"
    if sign * change < -interval:
        return "contradicted"
    if sign * change > interval:
        return "holds"
    return "not contradicted" if only_no_worse else "not shown"


def _pair(claim: Claim, results: Results, model: str) -> list[pd.DataFrame]:
    """The subject's and the control's scores."""
    names = claim.subject, claim.control
    if claim.evaluation:
        return [
            results.scores(model, run, METRICS[claim.metric].partition(":")[2] or claim.evaluation) for run in names
        ]
    run = "pretrained" if len(results.scores(model, "pretrained", claim.subject)) else "baseline"
    return [results.scores(model, run, method) for method in names]


def _measured(claim: Claim, results: Results, model: str) -> dict[str, float | str]:
    scores, control = _pair(claim, results, model)
    if scores.empty or control.empty or (shared := scores.merge(control, on=["image", "seed"])).empty:
        return {"Verdict": "not run"}
    change, interval = paired_difference(scores, control, METRICS[claim.metric].partition(":")[0])
    found = {"Images": shared.image.nunique(), "Seeds": shared.seed.nunique(), "Change": change}
    return found | {"Change" + CI: interval, "Verdict": verdict(claim.kind, change, interval)}


def build(results: Results) -> Table:
    rows = []
    for model in results.models():
        for claim in CLAIMS:
            subject, control = (
                RUNS[name]["label"] if claim.evaluation else EXPLAINERS[name] for name in (claim.subject, claim.control)
            )
            row = {"Model": short_name(model), "By": claim.by, "Method": subject, "Has": f"{claim.kind} {claim.metric}"}
            rows.append(row | {"Than": control} | _measured(claim, results, model))
    columns = ["Model", "By", "Method", "Has", "Than", "Images", "Seeds", "Change", "Change" + CI, "Verdict"]
    note = (
        "Changes are paired by image and seed. A claim holds, or is contradicted, if its 95% interval excludes 0. "
        "The intervals are not widened for the number of claims."
    )
    return Table("claims", "Claim by claim", pd.DataFrame(rows, columns=columns), note)
