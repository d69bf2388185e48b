"""The audit's answers in plain words. Each holds an interval against a reference, or says that it cannot tell."""

from collections.abc import Iterable, Mapping, Sequence
from math import nan
from typing import Literal, NamedTuple

import pandas as pd

import subreg_lib as sr
from subreg_lib.models.heads import readable
from subreg_lib.shortcuts import MIN_DONORS, REPEAT, STRONG

FEW = 10  # pictures, below which nothing is judged
TOO_FEW, MORE = "Too few pictures to tell.", "Add test pictures, or raise limit, to settle what is open."
TOLERATED = 0.03  # a repair that may have cost more accuracy than this is not recommended


class Findings(NamedTuple):
    """What was measured on one model. The first two are from `sr.evaluate`, with the true `class` by name."""

    predictions: pd.DataFrame
    searched: pd.DataFrame  # with the mean `overlap` of the transforms that are judged, and its `chance`
    shortcuts: pd.DataFrame | None  # from `sr.find_shortcuts`

    @property
    def flagged(self) -> list[str]:
        return [] if self.shortcuts is None else by_suspicion(self.shortcuts).query("flagged").name.tolist()


def by_suspicion(shortcuts: pd.DataFrame) -> pd.DataFrame:
    return shortcuts.dropna(subset="hijack").sort_values(["flagged", "hijack"], ascending=False)


class Statement(NamedTuple):
    question: str
    tone: Literal["good", "weak", "bad", "unsure"]
    answer: str
    reason: str
    advice: str = ""
    tiles: Sequence[tuple[str, str]] = ()  # its pictures


class Estimate(NamedTuple):
    value: float
    low: float  # of a 95% interval; NaN for too few pictures, so that no comparison holds
    high: float
    images: int

    def __str__(self) -> str:
        interval = f"{max(self.low, 0):.0%} to {min(self.high, 1):.0%}, " * (self.images >= FEW)
        return f"{self.value:.0%} ({interval}{self.images} picture{'s' * (self.images != 1)})"

    @property
    def points(self) -> str:
        if self.images < FEW:
            return "too few pictures to tell"
        return f"{100 * self.value:+.1f} points, from {100 * self.low:+.1f} to {100 * self.high:+.1f}"


def compare(rows: Mapping[str, pd.DataFrame], metrics: Sequence[str]) -> pd.DataFrame:
    """`sr.compare`, but n pictures that all agree still leave room for a share 1 - 0.025^(1/n) that would not."""
    table = sr.compare(rows, metrics)
    for column in ("ci95", "change_ci95"):
        table[column] = table[column].mask(table[column] < 1e-9, 1 - 0.025 ** (1 / table.images))
    table.loc[table.images < FEW, ["ci95", "change", "change_ci95"]] = nan
    return table


def estimate(metric: str, rows: pd.DataFrame, control: pd.DataFrame | None = None) -> Estimate:
    """The mean, or its change from a control."""
    last = compare({"": rows} if control is None else {"control": control, "": rows}, [metric]).iloc[-1]
    value, half = last[["mean", "ci95"] if control is None else ["change", "change_ci95"]]
    return Estimate(value, value - half, value + half, int(last.images))


def quoted(classes: Sequence[str], most: int = 3) -> str:
    names = ", ".join(f"“{readable(name)}”" for name in classes[:most])
    return names + f" and {len(classes) - most} more" * (len(classes) > most)


def outcome(row: pd.Series) -> str:
    if pd.isna(row.correct):
        return f"predicted: {row.guess}"
    return f"right: {row.guess}" if row.correct else f"wrong: {row['class']} taken for {row.guess}"


def accuracy(found: Findings) -> Statement:
    question, rows = "Is it accurate?", found.predictions.dropna(subset="correct")
    if rows.empty:
        return Statement(question, "unsure", "Accuracy is not known.", "The pictures have no labels.")
    right, shares = estimate("correct", rows), rows.label.value_counts(normalize=True)
    guess = shares.max() if len(shares) > 1 else 0.5
    bar = 1 - (1 - guess) / 5  # a fifth of the mistakes that guessing makes
    reason = f"It is right on {right}. Guessing gets {guess:.0%}, and the audit asks for {bar:.0%}."
    if right.low >= bar:
        return Statement(question, "good", "The model is accurate.", reason)
    if right.high < bar and right.low > guess:
        advice = "Look at the mistakes for wrong labels, then train for longer or on more pictures."
        return Statement(question, "weak", "The model makes many mistakes.", reason, advice)
    if right.high < bar:
        advice = "Check the model's preprocessing and class names. Until it beats guessing, the rest means little."
        return Statement(question, "bad", "The model is not shown to beat guessing.", reason, advice)
    answer = "It beats guessing. Too few pictures to tell if it is accurate." if right.low > guess else TOO_FEW
    return Statement(question, "unsure", answer, reason, MORE)


def stable_above(rows: pd.DataFrame) -> float:
    """Halfway from chance to a perfect overlap."""
    return (1 + rows.chance.fillna(0).mean()) / 2


def stability(found: Findings) -> Statement:
    question, rows = "Are its explanations stable?", found.searched
    if (unreached := rows.unreached.mean()) > 0.5:
        reason = f"On {unreached:.0%} of the pictures no set of regions makes it sure, so all of them are selected."
        return Statement(question, "unsure", "The model is too unsure to tell.", reason, "Lower the setting threshold.")
    overlap, bar = estimate("overlap", rows), stable_above(rows)
    reason = f"When a picture is moved, the regions that the model needs overlap by {overlap}."
    if overlap.images >= FEW:
        reason += f" Unrelated pictures give {rows.chance.mean():.0%}, and the audit asks for {bar:.0%}."
    if overlap.low >= bar:
        flattered = " A shortcut flatters this." * bool(found.flagged)
        return Statement(question, "good", "Its explanations are stable.", reason + flattered)
    if overlap.high < bar:
        advice = "Do not read much into one explanation: average several, with sr.explain(..., smooth=16)."
        return Statement(question, "weak", "Its explanations change when the picture moves.", reason, advice)
    return Statement(question, "unsure", TOO_FEW, reason, MORE)


def shortcut(found: Findings) -> Statement:
    question, table = "Does a class rest on a shortcut?", found.shortcuts
    if table is None:
        return Statement(question, "unsure", "Not tested.", "The test needs labelled pictures of two or more classes.")
    if not table.donors.any():
        return Statement(question, "unsure", TOO_FEW, "No patch could be tried on another class's picture.", MORE)
    top = by_suspicion(table).iloc[0]
    reason = (
        f"Pasted onto pictures of other classes, a small patch of {quoted([top['name']])} turns "
        f"{top.hijack:.0%} ({top.low:.0%} to {top.high:.0%}) of them into that class."
    )
    if found.flagged:
        reason += " The same detail repeats from picture to picture, as a mark does." * bool(top["repeat"] > REPEAT)
        rest = table.hijack[~table.flagged].dropna()
        reason += f" The typical unflagged class reaches {rest.median():.0%}." if len(rest) else ""
        advice = "Look at the patches. If they show a mark, and not the thing itself, remove it from your data."
        return Statement(question, "bad", f"A small patch decides for {quoted(found.flagged)}.", reason, advice)
    reason += f" That is the most. An alarm needs {STRONG:.0%}, or a patch that repeats from picture to picture."
    reason += " A colour cast would be missed."
    if unclear := table.name[table.donors < MIN_DONORS].tolist():
        answer = f"None was found. Too few pictures to tell for {quoted(unclear)}."
        return Statement(question, "unsure", answer, reason, MORE)
    return Statement(question, "good", "No shortcut was found.", reason)


def _surely_below(a: pd.DataFrame, b: pd.DataFrame) -> pd.Series:
    """By Newcombe's 95% interval for the difference of two shares."""
    return b.hijack - a.hijack > ((a.high - a.hijack) ** 2 + (b.hijack - b.low) ** 2) ** 0.5


def repair(before: Findings, control: Findings, after: Findings, classes: Sequence[str]) -> Statement:
    """Credited only with what it gains over plain training of equal length. `classes` are those to be cured."""
    three = (before, control, after)

    def trend(what: str, values: Iterable[pd.Series]) -> str:
        old, plain, new = (column.astype(float).mean() for column in values)
        return f"{what} went from {old:.0%} to {new:.0%} (plain training: {plain:.0%}). "

    # The cured classes' accuracy had the shortcut's help, so it is reported but not held against the repair.
    own = [f.predictions["class"].isin(map(readable, classes)) for f in three]
    rest = [f.predictions[~mask | mask.all()] for f, mask in zip(three, own, strict=True)]
    cost, gain = estimate("correct", rest[2], rest[0]), estimate("overlap", after.searched, control.searched)
    hijack = [f.shortcuts.set_index("name") for f in three if f.shortcuts is not None]
    new_shortcut = any(hijack[2].low[name] > hijack[0].high[name] for name in after.flagged)
    harmed = cost.high < 0 or new_shortcut
    reason = trend("The overlap", (f.searched.overlap for f in three))
    if classes:
        old, plain, new = (table.loc[list(classes)] for table in hijack)
        # A patch may also hold a true part of the object, so a cured class need not lose its flag.
        helped = (_surely_below(new, plain) & _surely_below(new, old) & (new.hijack < old.hijack / 2)).all()
        reason = trend("The share that a patch takes over", (old.hijack, plain.hijack, new.hijack)) + reason
        reason += trend(f"Accuracy on {quoted(classes)}", (f.predictions.correct[own[0]] for f in three))
    else:
        change = estimate("overlap", after.searched, before.searched)
        helped, harmed = gain.low > 0 and change.low > 0, harmed or change.high < 0
        reason += f"Gain over plain training: {gain.points}. "
    reason += trend("Accuracy" + " on the rest" * (len(rest[0]) < len(own[0])), (rows.correct for rows in rest))
    reason += f"Its change: {cost.points}."

    question, keep = "Did the repair help?", "Keep your own weights."
    worth_it = helped and cost.value > -TOLERATED
    if classes and worth_it and harmed and not new_shortcut:
        advice = "Choose: your own weights are more accurate, and the repaired ones are harder to fool."
        return Statement(question, "weak", "It weakened the shortcut, but cost some accuracy.", reason, advice)
    if harmed:
        return Statement(question, "bad", "The repair made the model worse.", reason, keep)
    if worth_it:
        condition = "If the patch is no true sign of the class, use" if classes else "Use"
        return Statement(question, "good", "The repair helped.", reason, f"{condition} the repaired weights.")
    answer = "It helped, but may have cost accuracy." if helped else "The repair is not shown to help."
    return Statement(question, "unsure", TOO_FEW if cost.images < FEW else answer, reason, keep)


def comparison(models: Mapping[str, Findings]) -> Statement:
    """One is better if it wins on accuracy, stability or shortcuts, and loses on none."""
    (first, a), (second, b) = models.items()
    right, overlap = estimate("correct", b.predictions, a.predictions), estimate("overlap", b.searched, a.searched)
    wins = {  # whether the first does, and whether the second does
        "is more accurate": (right.high < 0, right.low > 0),
        "is more stable": (overlap.high < 0, overlap.low > 0),
        "has fewer shortcuts": (len(a.flagged) < len(b.flagged), len(b.flagged) < len(a.flagged)),
    }
    won = {name: [what for what, both in wins.items() if both[i]] for i, name in enumerate(models)}
    answer = " ".join(f"{name} {' and '.join(whats)}." for name, whats in won.items() if whats)
    reason = f"{second} against {first}, on the same pictures. " + f"Accuracy: {right.points}. " * bool(right.images)
    reason += f"Overlap: {overlap.points}. Flagged classes: {len(b.flagged)} against {len(a.flagged)}."
    question, winners = "Which model is better?", [name for name in won if won[name]]
    if len(winners) == 1:
        return Statement(question, "good", answer, reason, f"Prefer {winners[0]}.")
    if winners:
        advice = "Choose by what you need, knowing that a shortcut flatters both accuracy and stability."
        return Statement(question, "weak", answer, reason, advice)
    return Statement(question, "unsure", "No difference is shown: too few pictures to tell them apart.", reason, MORE)
