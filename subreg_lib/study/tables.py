"""A table of means with intervals, and its CSV, Markdown and LaTeX forms."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from pandas.api.types import is_numeric_dtype
from torch import nn

from subreg_lib.runs import read_run
from subreg_lib.storage import atomic
from subreg_lib.study.results import as_csv

# The papers' names for the columns of `evaluate`, and for the explainers.
HEADERS = {"correct": "Accuracy", "flip_iou": "Flip IoU", "quarter_iou": "First-quarter IoU", "pointing_game": "PG"}
HEADERS |= {"epg": "EPG", "base_ch": "Base CH", "reverse_ch": "Reverse CH", "zoom_in_ch": "Zoom-in CH"}
HEADERS |= {name: name.title() for name in ("stability", "unreached", "area", "insertion", "deletion")}
HEADERS |= {f"{name}_correlation": f"{name.title()} r" for name in ("flip", "rotate", "zoom")}
HEADERS |= {f"{name}_base_ch": f"{name.title()} CH" for name in ("flip", "rotate", "zoom")}
HEADERS |= {f"{name}_quarter_iou": name.title() for name in ("flip", "shift", "zoom", "tilt", "mean")}
HEADERS |= {"mean_chance_iou": "Chance"}
LABELS = {"gradcam": "Grad-CAM", "gradcam++": "Grad-CAM++", "rollout": "Rollout", "scorecam": "Score-CAM"}
LABELS |= {"grad_eclip": "Grad-ECLIP", "attnlrp": "AttnLRP", "uniform": "Uniform map", "center": "Centre map"}
CI = " ci95"  # suffix of the column that holds a mean's half-width
OURS = "this code"
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "λ": r"$\lambda$"}
_LATEX |= {"±": r"$\pm$", "<": "$<$", ">": "$>$", "|": "$|$", "[": "{[}", "]": "{]}", "*": "{*}", "\n": " "}
_ESCAPES = str.maketrans(_LATEX | {character: "\\" + character for character in "&%$#_{}"})


def held_out(models: Mapping[str, nn.Module], *terms: str) -> pd.DataFrame:
    """Each run's loss terms on the validation images, before and after its training."""
    ends = {name: read_run(model).history[[f"val_{t}" for t in terms]].iloc[[0, -1]] for name, model in models.items()}
    named = {name: end.set_axis(["before", "after"]).set_axis(terms, axis=1).unstack() for name, end in ends.items()}
    return pd.DataFrame(named).T.round(5)


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|$&~])", r"\\\1", text.replace("\n", " "))


@dataclass(frozen=True, repr=False)
class Table:
    name: str  # of its files
    title: str
    frame: pd.DataFrame  # text columns, then numbers
    note: str
    blank: str = ""  # stands for a missing number

    @classmethod
    def of(cls, compared: pd.DataFrame, title: str = "") -> Table:
        """The result of `sr.compare` with a column for each metric: the means, then the changes from the first."""
        control, *others = names = compared.index.unique("name")
        lines = [(name, name, "mean", "ci95") for name in names]
        lines += [(f"{name}: change", name, "change", "change_ci95") for name in others]
        rows = [{"Method": label} for label, *_ in lines]
        for metric in compared.index.unique("metric"):
            for row, (_, name, *pair) in zip(rows, lines, strict=True):
                header = HEADERS.get(metric, metric)
                row[header], row[header + CI] = compared.loc[(metric, name), pair]
        note = f"Means with 95% intervals, on {compared.images.max()} test images."
        note += f" Changes are from “{control}”, paired by image." * bool(others)
        return cls("comparison", title, pd.DataFrame(rows), note, "missing")

    def __repr__(self) -> str:
        return f"Table({self.name}, {len(self.frame)} rows)"

    def cells(self) -> pd.DataFrame:
        def cell(row: pd.Series, column: str) -> str:
            value, interval = row[column], row.get(column + CI)
            if isinstance(value, str) or pd.isna(value):
                return value if isinstance(value, str) else self.blank
            if row.get("Source", OURS) != OURS or column.startswith(("Images", "Seeds", "No box", "Empty maps")):
                return f"{value:.10g}"
            if column == "Minutes":
                return f"{value:.1f}"
            return f"{value:.3f}" + ("" if pd.isna(interval) else f" ± {interval:.3f}")

        columns = [column for column in self.frame if not column.endswith(CI)]
        return pd.DataFrame([{column: cell(row, column) for column in columns} for _, row in self.frame.iterrows()])

    def markdown(self) -> str:
        body = self.cells().map(escape_markdown).to_markdown(index=False, disable_numparse=True)
        return f"**{self.title}**\n\n" * bool(self.title) + f"{body}\n\n{escape_markdown(self.note)}\n"

    _repr_markdown_ = markdown

    def latex(self) -> str:
        """Needs the booktabs and graphicx packages."""
        cells = self.cells().map(lambda text: text.translate(_ESCAPES))
        header, *rows = (" & ".join(row) + r" \\" for row in [list(cells.columns), *cells.to_numpy().tolist()])
        lines = [
            r"\begin{table}",
            rf"\caption{{{f'{self.title}. {self.note}'.translate(_ESCAPES)}}}",
            r"\resizebox{\linewidth}{!}{\begin{tabular}{"
            + "".join("lr"[is_numeric_dtype(self.frame[c])] for c in cells)
            + "}",
            *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
            r"\end{tabular}}",
            r"\end{table}",
        ]
        return "\n".join(lines) + "\n"

    def write(self, folder: Path) -> Table:
        for suffix, text in {"csv": as_csv(self.frame), "md": self.markdown(), "tex": self.latex()}.items():
            with atomic(folder / f"{self.name}.{suffix}") as scratch:
                scratch.write_text(text, encoding="utf-8")
        return self
