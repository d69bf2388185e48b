"""A table of means with intervals, and its CSV, Markdown and LaTeX forms."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd
from pandas.api.types import is_numeric_dtype
from scipy import stats

from subreg_lib.storage import atomic
from subreg_lib.study.results import write_csv

CI = " ci95"  # suffix of the column that holds a mean's half-width
OURS = "this code"
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "λ": r"$\lambda$"}
_LATEX |= {"±": r"$\pm$", "<": "$<$", ">": "$>$", "|": "$|$", "[": "{[}", "]": "{]}", "*": "{*}", "\n": " "}
_LATEX |= {character: "\\" + character for character in "&%$#_{}"}


def mean_and_interval(scores: pd.DataFrame, metric: str) -> tuple[float, float]:
    """The mean, and the half-width of a 95% t interval that treats both images and seeds as samples."""
    grid = scores.assign(value=scores[metric].astype(float), seed=scores.get("seed", 0))
    grid = grid.pivot_table("value", "image", "seed")
    by_image, (images, seeds) = grid.mean(axis=1), grid.shape
    if images < 5:  # it would be wider than the metric's range
        return by_image.mean(), float("nan")
    of_images, of_seeds, freedom = by_image.var() / images, 0.0, images - 1.0
    if seeds > 1:  # two-way random effects: the part of the seeds' spread that the images' noise does not explain
        rest = grid.sub(by_image, axis=0)
        noise = (rest - rest.mean()).pow(2).sum().sum() / ((images - 1) * (seeds - 1))
        of_seeds = max(0.0, rest.mean().var() - noise / images) / seeds
    if of_seeds:  # Satterthwaite
        freedom = (of_images + of_seeds) ** 2 / (of_images**2 / (images - 1) + of_seeds**2 / (seeds - 1))
    return by_image.mean(), (of_images + of_seeds) ** 0.5 * stats.t.ppf(0.975, freedom)


def paired_difference(scores: pd.DataFrame, control: pd.DataFrame, metric: str) -> tuple[float, float]:
    """The same for the difference on the images, and seeds, that both have."""
    keys = [key for key in ("image", "seed") if key in scores]
    both = scores[[*keys, metric]].merge(control[[*keys, metric]], on=keys)
    return mean_and_interval(
        both.assign(change=both[f"{metric}_x"].astype(float) - both[f"{metric}_y"].astype(float)), "change"
    )


def escape_latex(text: str) -> str:
    return text.translate(str.maketrans(_LATEX))


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|$&~])", r"\\\1", text.replace("\n", " "))


@dataclass(frozen=True, repr=False)
class Table:
    name: str
    title: str
    frame: pd.DataFrame  # text columns (in a study Source, Model and Method), then numbers
    note: str
    blank: str = ""  # stands for a missing number

    @property
    def ours(self) -> pd.DataFrame:
        """The rows measured here, by method."""
        return self.frame[self.frame.Source == OURS].set_index("Method")

    def only(self, *methods: str) -> Table:
        return replace(self, frame=self.frame[self.frame.Method.isin(methods)].dropna(axis=1, how="all"))

    def head(self, rows: int) -> Table:
        return replace(self, frame=self.frame.head(rows))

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
        return f"**{self.title}**\n\n{body}\n\n{escape_markdown(self.note)}\n"

    _repr_markdown_ = markdown

    def latex(self) -> str:
        """Needs the booktabs and graphicx packages."""
        cells = self.cells().map(escape_latex)
        header, *rows = (" & ".join(row) + r" \\" for row in [list(cells.columns), *cells.to_numpy().tolist()])
        lines = [
            r"\begin{table}",
            rf"\caption{{{escape_latex(f'{self.title}. {self.note}')}}}",
            r"\resizebox{\linewidth}{!}{\begin{tabular}{"
            + "".join("lr"[is_numeric_dtype(self.frame[c])] for c in cells)
            + "}",
            *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
            r"\end{tabular}}",
            r"\end{table}",
        ]
        return "\n".join(lines) + "\n"

    def write(self, folder: Path) -> list[Path]:
        paths = [folder / f"{self.name}.{suffix}" for suffix in ("csv", "md", "tex")]
        write_csv(self.frame, paths[0])
        for path, text in zip(paths[1:], (self.markdown(), self.latex()), strict=True):
            with atomic(path) as scratch:
                scratch.write_text(text, encoding="utf-8")
        return paths
