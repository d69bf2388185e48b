"""The audit's statements, from made-up measurements."""

import numpy as np
import pandas as pd
import pytest

from subreg_lib.shortcuts import wilson
from subreg_lib.study import audit, verdict
from subreg_lib.study.report import Report


def findings(right=(95, 95), overlap=0.8, hijack=(0.0, 0.0), each=100, searched=30, donors=12, unreached=0.0):
    """Two classes, of which the first `right` pictures are right. Overlaps alternate around their mean."""
    predictions = pd.DataFrame(
        {"image": f"{name}{n}", "class": name, "label": label, "correct": n < right[label]}
        for label, name in enumerate("ab")
        for n in range(each)
    )
    rows = predictions.head(searched).assign(chance=0.1, unreached=unreached)
    rows["overlap"] = overlap + 0.1 * (-1) ** np.arange(len(rows))
    shortcuts = pd.DataFrame({"name": ["a", "b"], "hijack": hijack, "donors": donors, "repeat": 0.0})
    shortcuts["low"], shortcuts["high"] = wilson(shortcuts.hijack, shortcuts.donors)
    return verdict.Findings(predictions, rows, shortcuts.assign(flagged=(shortcuts.hijack > 0.8) & (donors > 4)))


@pytest.mark.parametrize(
    ("right", "each", "answer"),
    [
        ((99, 99), 100, "The model is accurate."),
        ((70, 70), 100, "The model makes many mistakes."),
        ((100, 0), 100, "The model is not shown to beat guessing."),
        ((6, 6), 6, "It beats guessing. Too few pictures to tell if it is accurate."),
        ((2, 2), 2, "Too few pictures to tell."),
    ],
)
def test_accuracy_is_judged_against_guessing(right, each, answer):
    statement = verdict.accuracy(findings(right, each=each))
    assert statement.answer == answer
    assert "Guessing gets 50%, and the audit asks for 90%" in statement.reason


def test_pictures_that_all_agree_still_get_an_interval():
    right = verdict.estimate("correct", findings((6, 6), each=6).predictions)
    assert right.low**12 == pytest.approx(0.025)  # the accuracy at which twelve in a row have a chance of 2.5%
    assert str(right) == "100% (74% to 100%, 12 pictures)"
    few = findings((2, 2), each=2).predictions
    assert (str(verdict.estimate("correct", few)), verdict.estimate("correct", few, few.copy()).points) == (
        "100% (4 pictures)",
        "too few pictures to tell",
    )


@pytest.mark.parametrize(
    ("given", "tone"),
    [({}, "good"), ({"overlap": 0.3}, "weak"), ({"overlap": 0.55}, "unsure"), ({"searched": 3}, "unsure")],
)
def test_stability_is_judged_halfway_from_chance(given, tone):
    assert verdict.stability(findings(**given)).tone == tone


def test_selecting_everything_is_not_called_stable():
    assert verdict.stability(findings(overlap=0.9, unreached=1.0)).answer == "The model is too unsure to tell."


def test_a_shortcut_is_named_and_too_few_donors_are_no_all_clear():
    assert verdict.shortcut(findings(hijack=(0.1, 0.9))).answer == "A small patch decides for “b”."
    assert verdict.shortcut(findings()).answer == "No shortcut was found."
    assert "Too few pictures to tell for “a”, “b”" in verdict.shortcut(findings(donors=2)).answer
    assert "flatters" in verdict.stability(findings(hijack=(0.1, 0.9))).reason


@pytest.mark.parametrize(
    ("control", "after", "answer"),
    [
        ({}, {"overlap": 0.6}, "The repair helped."),
        ({"overlap": 0.6, "right": (99, 99)}, {"overlap": 0.6, "right": (99, 99)}, "The repair is not shown to help."),
        ({}, {"overlap": 0.6, "right": (50, 50)}, "The repair made the model worse."),
        ({}, {"overlap": 0.1}, "The repair made the model worse."),
        ({}, {"overlap": 0.6, "hijack": (0.0, 1.0)}, "The repair made the model worse."),
    ],
)
def test_a_repair_gets_no_credit_for_plain_training_and_is_recommended_only_if_it_helped(control, after, answer):
    statement = verdict.repair(*(findings(**{"overlap": 0.3} | given) for given in ({}, control, after)), [])
    assert (statement.answer, "repaired weights" in statement.advice) == (answer, answer == "The repair helped.")


def test_a_cure_may_cost_the_marked_class_its_borrowed_accuracy_but_not_the_others():
    before = findings((100, 95), hijack=(1.0, 0.0))
    cured = verdict.repair(before, findings((100, 95), hijack=(1.0, 0.0)), findings((60, 95)), ["a"])
    assert (cured.tone, "Accuracy on “a” went from 100% to 60%" in cured.reason) == ("good", True)
    assert verdict.repair(before, findings(hijack=(1.0, 0.0)), findings((100, 70)), ["a"]).tone == "bad"
    assert verdict.repair(before, findings(), findings(), ["a"]).tone == "unsure"  # plain training cured it too


@pytest.mark.parametrize(("old", "new", "tone"), [(0.55, 0.15, "good"), (0.55, 0.25, "unsure"), (1.0, 0.55, "unsure")])
def test_a_cure_must_surely_lower_the_hijack_and_halve_it(old, new, tone):
    before, after = (findings(hijack=(share, 0.0), donors=16) for share in (old, new))
    assert verdict.repair(before, before, after, ["a"]).tone == tone


def test_a_cure_with_a_small_but_sure_cost_is_left_to_the_user():
    before = findings((500, 500), hijack=(1.0, 0.0), each=500)
    small, large = (verdict.repair(before, before, findings((500, right), each=500), ["a"]) for right in (490, 480))
    assert (small.tone, small.advice.startswith("Choose"), large.tone) == ("weak", True, "bad")


def test_a_model_is_preferred_only_if_it_wins_somewhere_and_loses_nowhere():
    def judge(**given):
        return verdict.comparison({"A": findings(), "B": findings(**given)})

    assert (judge(right=(70, 70)).answer, judge(right=(70, 70)).advice) == ("A is more accurate.", "Prefer A.")
    mixed = judge(right=(100, 100), hijack=(1.0, 0.0))
    assert (mixed.answer, mixed.tone) == ("A has fewer shortcuts. B is more accurate.", "weak")
    assert judge(right=(94, 95)).tone == "unsure"


def test_swapped_classes_stop_the_audit_but_a_class_that_is_simply_missed_does_not():
    def rows(guesses, each=10):
        frame = pd.DataFrame({"class": list("abcd") * each, "guess": list(guesses) * each})
        return frame.assign(correct=frame["class"] == frame.guess)

    with pytest.raises(ValueError, match="another order: it takes “a”, “b” for “b”, “a”"):
        audit.check_class_order(rows("bacd"))
    for fine in (rows("abcd"), rows("aacd"), rows("aaaa"), rows("bacd", each=2)):
        audit.check_class_order(fine)


def test_every_text_in_the_report_stays_text(tmp_path):
    evil = '<img src=x onerror="1">'
    statement = verdict.Statement(evil, "bad", evil, evil, evil, [("", evil)])
    report = Report([statement], evil, [evil])
    page = report.write(tmp_path, [], {"More": [statement]}, {"images": evil}).read_text()
    for html, count in ((page, 13), (report._repr_html_(), 7)):
        assert (html.count("&lt;img src=x"), "<img src=x" in html) == (count, False)
