import shutil

import pandas as pd
import pytest
import skimage.data
import torch
from PIL import Image

import subreg_lib as sr
from subreg_lib import cost
from subreg_lib.study import Explorer, explorer
from tests import cells, test_invariance, toys

CAT = Image.fromarray(skimage.data.chelsea())


def audit(images, **given):
    return cells.run("12", images=str(images), **{"limit": "4", "settings": "{epochs: 1}"} | given)


def folder_of(model):
    return str(sr.read_run(model).folder)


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
    options = {name: value for name, value in toys.SMALL.items() if name not in ("img_size", "num_classes")}
    given = {"model": str(tmp_path / "mine.pth"), "architecture": "vit_tiny_patch16_224.augreg_in21k_ft_in1k"}
    given |= {"classes": str(tmp_path / "names.txt"), "settings": {"epochs": 1, "flip": True, "model_options": options}}
    done = audit(folders, **given)
    before, after = done["searched"].values()
    assert (set(before.search), set(before["class"])) == ({"draft, early stop"}, set(data.classes[:3]))
    assert "Auditing 3 images takes under a minute" in capsys.readouterr().err

    table = done["summary"]()
    assert table.frame.Model.tolist() == ["Before", "After", "After: change"]
    assert table.frame.Area[2] == pytest.approx(after.area.mean() - before.area.mean())
    assert table.frame["On object"].isna().all()
    assert "missing" in table.markdown()
    assert "Search: draft" in table.note
    (exported,) = done["folder"].glob("model-*")
    assert sr.load_model(exported).pretrained_cfg["label_names"] == data.classes

    assert audit(folders, **given)["folder"] == done["folder"]
    first = (done["folder"] / "summary.csv").read_bytes()
    Image.new("RGB", (40, 40), "red").save(folders / data.classes[0] / "more.png")
    assert audit(folders, **given)["folder"] != done["folder"]
    assert (done["folder"] / "summary.csv").read_bytes() == first


def test_without_labels_it_audits_what_needs_none(baseline, folders, capsys):
    done = audit(folders, model=folder_of(baseline), labels="false")
    assert "needs labelled training images" in capsys.readouterr().out
    row = done["summary"]().frame.iloc[0]
    assert (pd.isna(row.Accuracy), row.Stability) == (True, pytest.approx(done["searched"]["Before"].stability.mean()))
    assert "predicted " in done["by_class"].markdown()


def test_a_general_model_learns_the_classes_first_and_a_cnn_gets_the_exact_search(folders):
    settings = {"epochs": 1, "grid": 2, "model_options": {"pretrained": False, "num_classes": 0}}
    done = audit(folders, model="test_resnet", img_size="32", settings=settings, method="none")
    assert (done["original"].num_classes, done["config"].test_search, done["repaired"]) == (3, "exact", None)


def test_a_model_of_left_and_right_is_not_repaired_or_exported(tmp_path, capsys):
    data = test_invariance.drawn(tmp_path / "arrows", "sides")
    model = sr.train(test_invariance.small_vit(), data, "baseline", test_invariance.CONFIG)
    done = audit(tmp_path / "arrows", model=folder_of(model))
    assert "No repair: The method 'mirror' trains on mirror images, but a mirror changes" in capsys.readouterr().out
    assert (done["summary"]().frame.Accuracy.tolist(), list(done["folder"].glob("model-*"))) == ([1], [])


def test_a_fine_tuned_model_is_never_given_a_new_head(baseline, folders):
    next(folders.iterdir()).rename(folders / "$x$ <b>")
    with pytest.raises(ValueError, match=r"do not cover .*\$x\$ <b>"):
        audit(folders, model=folder_of(baseline))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"labels": "maybe"}, "(?s)labels.*'maybe'"),
        ({"limit": "1,2"}, "limit='1,2'"),
        ({"method": "miror"}, "Unknown training method"),
        ({"search": "fast"}, "search='fast'"),
    ],
)
def test_bad_parameters_are_refused_before_any_work(baseline, folders, given, message):
    with pytest.raises(ValueError, match=message):
        audit(folders, model=folder_of(baseline), **given)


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
