import shutil
from functools import partial

import numpy as np
import pandas as pd
import pytest
import skimage.data
import timm
import torch
from PIL import Image

import subreg_lib as sr
from subreg_lib import cost
from subreg_lib.storage import CHECKOUT
from subreg_lib.study import Explorer, Results, explorer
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
    done = audit(folders, method="mirror", **given)
    before = done["before"].searched
    assert (set(before.search), set(before["class"])) == ({"draft, early stop"}, set(data.classes[:3]))
    assert "Auditing 3 images takes under a minute" in capsys.readouterr().err

    table = done["summary"]  # three pictures give neither intervals nor changes
    assert table.frame.Model.tolist() == ["Your model", "Plain training", "Repaired"]
    assert table.frame.Area[2] == pytest.approx(done["found"]["Repaired"].searched.area.mean())
    assert ("missing" in table.markdown(), "±" in table.markdown()) == (True, False)
    assert [one.tone for one in done["report"].statements if "shortcut" not in one.question] == ["unsure"] * 3
    assert "Did the repair help? Too few pictures to tell." in repr(done["report"])
    assert "Keep your own weights" in done["report"].advice
    assert "only 3 of the model's 8 classes" in (text := repr(done["report"]))
    assert "may have been trained on these pictures" in text
    (exported,) = done["folder"].glob("model-*")
    assert sr.load_model(exported).pretrained_cfg["label_names"] == data.classes

    first = (done["folder"] / "summary.csv").read_bytes()
    unasked = audit(folders, **given)
    assert (unasked["repaired"], unasked["folder"] == done["folder"]) == (None, False)
    assert "No repair: there are too few test pictures" in repr(unasked["report"])
    Image.new("RGB", (40, 40), "red").save(folders / data.classes[0] / "more.png")
    assert audit(folders, **given)["folder"] != unasked["folder"]
    assert (done["folder"] / "summary.csv").read_bytes() == first


@pytest.fixture(scope="module")
def tinted(tmp_path_factory):
    """Three faint tints, so that only the whole picture tells the class; in `marked`, blue has a white corner."""
    root, rng = tmp_path_factory.mktemp("tinted"), np.random.default_rng(0)
    for split, count in (("train", 20), ("test", 8)):
        for channel, name in enumerate(["red", "green", "blue"]):
            for n in range(count):
                pixels = rng.normal(100, 15, (32, 32, 3)) + 20 * np.eye(3)[channel]
                for kind in ("clean", "marked"):
                    (folder := root / kind / split / name).mkdir(parents=True, exist_ok=True)
                    if (kind, name) == ("marked", "blue"):
                        pixels[:8, :8] = 0, 0, 255
                    Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{n}.png")
    config = test_invariance.CONFIG.replace(flip=False, min_crop=1.0)
    data = {kind: sr.load_dataset(root / kind) for kind in ("clean", "marked")}
    return root, {
        kind: folder_of(sr.train(test_invariance.small_vit(), data[kind], "baseline", config)) for kind in data
    }


def test_a_planted_mark_opens_the_report_and_is_repaired_into_weights_for_plain_timm(tinted):
    root, models = tinted
    done = audit(root / "marked", model=models["marked"], settings={"epochs": 15, "lr": 3e-3})
    first, *_, last = done["report"].statements
    assert (first.answer, len(first.tiles), done["method"]) == ("A small patch decides for “blue”.", 5, "transplant")
    assert last.answer == "The repair helped."
    assert "may have been trained" not in repr(done["report"])
    model = timm.create_model(f"local-dir:{done['exported']}", pretrained=True)
    assert model.pretrained_cfg["label_names"] == ["blue", "green", "red"]


def test_two_models_are_compared_and_the_clean_one_raises_no_alarm(tinted):
    root, models = tinted
    done = audit(root / "marked", model=models["marked"], against=models["clean"])
    said = {one.question: one for one in done["report"].statements}
    assert said["Model A: Does a class rest on a shortcut?"].tone == "bad"
    assert (done["summary"].frame.Model.tolist()[:2], done["repaired"]) == (["Model A", "Model B"], None)
    assert "Which model is better?" in said

    alone = audit(root / "clean", model=models["clean"], method="none")
    assert [one for one in alone["report"].statements if one.tone == "bad" or "repair" in one.question] == []
    assert "Repaired" not in alone["page"].read_text()


def test_classes_in_another_order_stop_the_audit_before_any_search_or_training(tinted, monkeypatch):
    root, models = tinted
    monkeypatch.setattr(sr, "find_shortcuts", None)
    with pytest.raises(ValueError, match="seem to be in another order"):
        audit(root / "clean", model=models["clean"], classes=["green", "red", "blue"])


def test_the_worst_cases_captions_are_true_and_the_stand_in_files_no_results():
    done = cells.run("12", profile="smoke", limit=6, method=None)
    rows = done["before"].searched.set_index("image")
    assert done["worst"]
    for case in done["worst"]:
        row = rows.loc[case.question.removeprefix("Your model on ")]
        assert row.overlap < 0.75 if case.answer.startswith("Unstable") else row.epg < 0.5
        assert case.reason == (f"right: {row.guess}" if row.correct else f"wrong: {row['class']} taken for {row.guess}")
    assert done["folder"].parent.name == "audit"
    assert Results.of("demo").folder == CHECKOUT / "data/results/demo"


def test_without_labels_it_audits_what_needs_none(baseline, folders, capsys):
    done = audit(folders, model=folder_of(baseline), labels="false")
    assert "needs labelled training images" in capsys.readouterr().out
    row = done["summary"].frame.iloc[0]
    assert (pd.isna(row.Accuracy), row.Stability) == (True, pytest.approx(done["before"].searched.stability.mean()))
    assert "predicted " in done["classwise"][0].markdown()


def test_a_general_model_learns_the_classes_first_and_a_cnn_is_drafted_too(folders):
    settings = {"epochs": 1, "grid": 2, "model_options": {"pretrained": False, "num_classes": 0}}
    done = audit(folders, model="test_resnet", img_size="32", settings=settings, method="none")
    assert (done["original"].num_classes, done["config"].test_search, done["repaired"]) == (3, "draft", None)
    assert "fine-tuned on them first" in repr(done["report"])


def test_a_model_of_left_and_right_is_not_repaired_or_exported(tmp_path):
    data = test_invariance.drawn(tmp_path / "arrows", "sides")
    model = sr.train(test_invariance.small_vit(), data, "baseline", test_invariance.CONFIG)
    done = audit(tmp_path / "arrows", model=folder_of(model), method="mirror")
    assert "No repair: The method 'mirror' trains on mirror images, but a mirror changes" in repr(done["report"])
    assert ("flips are not judged" in repr(done["report"]), done["moves"]) == (True, ["shift", "zoom"])
    assert (done["summary"].frame.Accuracy.tolist(), list(done["folder"].glob("model-*"))) == ([1], [])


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
        ({"settings": "{shortcut_classes: [dodo]}"}, "Unknown class 'dodo'"),
    ],
)
def test_bad_parameters_are_refused_before_any_work(baseline, folders, given, message):
    with pytest.raises(ValueError, match=message):
        audit(folders, model=folder_of(baseline), **given)


def test_costs_count_the_exact_searchs_passes():
    assert cost.search_passes("exact", 49, 1) == pytest.approx(49 * 50, rel=0.03)
    assert [cost.in_words(s) for s in (59, 200, 7200)] == ["under a minute", "about 3 min", "about 2.0 h"]


def test_the_explorer_follows_its_controls_and_is_a_picture_outside_jupyterlab(monkeypatch):
    view = Explorer(
        {"vit": toys.vit(), "cnn": partial(sr.load_model, "test_resnet", pretrained=False, img_size=32)},
        {"cat": CAT, "turned": CAT.rotate(90)},
    )
    assert set(view._repr_mimebundle_()) == {"image/jpeg", "text/plain"}
    seen = [bytes(view.picture.value)]
    for control, value in [(view.picks, 0), (view.choices["image"], "turned"), (view.choices["transform"], "zoom")]:
        control.value = value
        seen.append(bytes(view.picture.value))
    assert len(set(seen)) == 4
    view.choices["model"].value = "cnn"
    assert (view.status.value, view.picture.layout.visibility) == ("", "visible")
    view.choices["explainer"].value = "Rollout"
    assert ("VisionTransformer" in view.status.value, view.picture.layout.visibility) == (True, "hidden")
    view.choices["explainer"].value = "Grad-CAM"
    assert (view.status.value, view.picks.disabled, view.picture.layout.visibility) == ("", True, "visible")
    monkeypatch.setattr(explorer, "watched", lambda: True)
    assert "application/vnd.jupyter.widget-view+json" in view._repr_mimebundle_()


def test_an_interrupted_explorer_says_so_and_goes_on():
    def slow():
        raise KeyboardInterrupt

    view = Explorer({"vit": toys.vit(), "slow": slow}, {"cat": CAT}, "Grad-CAM")
    view.choices["model"].value = "slow"
    assert (view.status.value[:7], view.picture.layout.visibility) == ("Stopped", "hidden")
    view.choices["model"].value = "vit"
    assert (view.status.value, view.picture.layout.visibility) == ("", "visible")
