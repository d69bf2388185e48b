import shutil

import pandas as pd
import pytest
import torch

import subreg_lib as sr
from subreg_lib import cost
from subreg_lib.study import Explorer, explorer, open_audit
from subreg_lib.study.table import paired_difference
from tests import toys
from tests.test_own_models import ARCHITECTURE, CAT

DEFAULTS = dict.fromkeys(["model", "architecture", "img_size", "classes", "boxes", "search"])
DEFAULTS |= {"labels": True, "limit": "4", "method": "mirror", "settings": "{epochs: 1}", "profile": "demo"}


def audit_of(images, **given):
    return open_audit(str(images), **DEFAULTS | given)


@pytest.fixture
def folders(data, tmp_path):
    """Three of the classes, as class folders with no boxes."""
    for record in data.train.records:
        if record.label < 3:
            (folder := tmp_path / "my birds" / data.classes[record.label]).mkdir(parents=True, exist_ok=True)
            shutil.copy(data.train.root / record.name, folder)
    return tmp_path / "my birds"


def test_a_weights_file_is_audited_repaired_and_exported_with_all_its_classes(
    baseline, data, folders, tmp_path, capsys
):
    torch.save(baseline.state_dict(), tmp_path / "mine.pth")
    (tmp_path / "names.txt").write_bytes(("\ufeff" + "\r\n".join(data.classes) + "\r\n\r\n").encode())
    options = dict(ARCHITECTURE)
    given = {"model": str(tmp_path / "mine.pth"), "architecture": options.pop("architecture")}
    audit = audit_of(
        folders, classes=str(tmp_path / "names.txt"), settings={"epochs": 1, "model_options": options}, **given
    )
    before, after = audit.before(), audit.repair()
    assert set(before.rows.search) == {"draft, early stop"}
    assert set(before.rows["class"]) == set(data.classes[:3])
    assert "Auditing 3 images takes under a minute" in capsys.readouterr().err

    table = audit.summary(before, after)
    assert table.frame.Model.tolist() == ["Before", "After", "Change"]
    assert table.frame.Area[2] == pytest.approx(after.rows.area.mean() - before.rows.area.mean())
    assert table.frame["On object"].isna().all()
    assert "missing" in table.markdown()
    assert "Search: draft" in table.note
    assert audit.worst_cases(before, after).data.startswith(b"\xff\xd8")
    for _ in range(2):  # a notebook is run again
        audit.export(after)
    (exported,) = audit.folder.glob("model-*")
    assert sr.load_model(exported).pretrained_cfg["label_names"] == data.classes


def test_without_labels_it_audits_what_needs_none(baseline, folders, capsys):
    audit = audit_of(folders, model=str(sr.read_run(baseline).folder), labels="false")
    before = audit.before()
    assert audit.repair() is None
    assert "needs labelled training images" in capsys.readouterr().out
    row = audit.summary(before).frame.iloc[0]
    assert (pd.isna(row.Accuracy), row.Stability) == (True, before.rows.stability.mean())
    assert "predicted " in audit.by_class(before).data


def test_a_general_model_learns_the_classes_first_and_a_cnn_gets_the_exact_search(folders):
    settings = {"epochs": 1, "grid": 2, "model_options": {"pretrained": False, "num_classes": 0}}
    audit = audit_of(folders, model="test_resnet", img_size="32", settings=settings, method="none")
    assert (audit.model.num_classes, audit.search, audit.repair()) == (3, "exact", None)


def test_a_fine_tuned_model_is_never_given_a_new_head(baseline, folders):
    next(folders.iterdir()).rename(folders / "$x$ <b>")
    with pytest.raises(ValueError, match=r"do not cover .*\$x\$ <b>"):
        audit_of(folders, model=str(sr.read_run(baseline).folder)).before()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"labels": "maybe"}, "labels='maybe'"),
        ({"limit": "1,2"}, "limit='1,2'"),
        ({"method": "miror"}, "Unknown training method"),
        ({"search": "fast"}, "Unknown search"),
    ],
)
def test_bad_parameters_are_refused_before_any_work(baseline, folders, given, message):
    with pytest.raises(ValueError, match=message):
        audit_of(folders, model=str(sr.read_run(baseline).folder), **given)


def test_a_paired_interval_ignores_what_the_images_share():
    control = pd.DataFrame({"image": list("abcdef"), "x": [0, 10, 20, 30, 40, 99]})
    scores = pd.DataFrame({"image": list("edcba"), "x": [41, 32, 23, 14, 5]})
    assert paired_difference(scores, control, "x") == pytest.approx((3, 2.7764 * (2.5 / 5) ** 0.5), abs=1e-4)


def test_costs_count_the_exact_searchs_passes():
    assert cost.search_passes("exact", 49, 1) == pytest.approx(49 * 50, rel=0.03)
    assert [cost.in_words(s) for s in (59, 200, 7200)] == ["under a minute", "about 3 min", "about 2.0 h"]


def test_the_explorer_follows_its_controls_and_is_a_picture_outside_jupyterlab(monkeypatch):
    view = Explorer({"vit": toys.vit(), "cnn": toys.resnet}, {"cat": CAT, "turned": CAT.rotate(90)})
    assert set(view._repr_mimebundle_()) == {"image/jpeg", "text/plain"}
    seen = [bytes(view.picture.value)]
    for control, value in [(view.picks, 0), (view.choices["image"], "turned"), (view.choices["transform"], "zoom")]:
        control.value = value
        seen.append(bytes(view.picture.value))
    assert len(set(seen)) == 4
    view.choices["model"].value = "cnn"
    assert ("search='exact'" in view.status.value, view.picture.layout.visibility) == (True, "hidden")
    view.choices["explainer"].value = "Grad-CAM"
    assert (view.status.value, view.picks.disabled, view.picture.layout.visibility) == ("", True, "visible")
    monkeypatch.setattr(explorer, "watched", lambda: True)
    assert "application/vnd.jupyter.widget-view+json" in view._repr_mimebundle_()
