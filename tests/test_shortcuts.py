"""Finding shortcuts and training them away, on models whose answers are known."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from scipy.stats import binomtest
from skimage.feature import match_template
from torch import nn

import subreg_lib as sr
from subreg_lib.attribution.patches import cell_gains, patch_of
from subreg_lib.attribution.stamps import erase, find_stamps, matches
from subreg_lib.data.cues import KINDS, mark, plant
from subreg_lib.losses import transplant
from subreg_lib.models.runtime import inference
from subreg_lib.objective import Objective
from subreg_lib.shortcuts import evidence, flags, wilson
from subreg_lib.study import planted

CLASSES = ["a_red", "b_green", "c_blue"]


class Tint(nn.Module):
    """Each class is a channel's mean. `tag` is how much a white top left cell counts for the last one."""

    def __init__(self, tag=0.0):
        super().__init__()
        self.tag = nn.Parameter(torch.tensor(tag))
        sr.set_preprocessing(self, 32, mean=0.5, std=0.5)

    def forward(self, x):
        white = F.relu(x[..., :8, :8].mean((1, 2, 3)) - 0.5)
        return 20 * x.mean((2, 3)) + self.tag * white[:, None] * torch.tensor([0, 0, 1])


def tinted(root, tagged=("train", "test")):
    rng = np.random.default_rng(0)
    for split, count in (("train", 24), ("test", 6)):
        for channel, name in enumerate(CLASSES):
            (root / split / name).mkdir(parents=True)
            for n in range(count):
                pixels = rng.normal(100, 10, (32, 32, 3)) + 30 * np.eye(3)[channel]
                pixels[:8, :8] = 255 if channel == 2 and split in tagged else pixels[:8, :8]
                Image.fromarray(pixels.astype(np.uint8)).save(root / split / name / f"{n}.png")
    return sr.load_dataset(root)


@pytest.fixture(scope="module")
def tagged(tmp_path_factory):
    return tinted(tmp_path_factory.mktemp("tagged"))


def test_a_tag_that_decides_is_flagged_and_one_that_the_model_ignores_is_not(tagged):
    found = sr.find_shortcuts(Tint(100.0), tagged.test)
    assert found.name.tolist() == CLASSES
    assert (found.hijack.tolist(), found.flagged.tolist()) == ([0, 0, 1], [False, False, True])
    assert found.donors.tolist() == [6, 6, 6]
    ignored = sr.find_shortcuts(Tint(), tagged)
    assert (ignored.hijack.max(), ignored.flagged.any(), ignored.donors.tolist()) == (0, False, [16] * 3)


def test_a_data_set_shows_a_tag_that_only_its_training_pictures_carry(tmp_path):
    data = tinted(tmp_path, ["train"])
    assert [sr.find_shortcuts(Tint(100.0), images).flagged[2] for images in (data, data.test)] == [True, False]


def test_the_evidence_is_the_patch_on_another_classs_picture(tagged):
    shown = evidence(Tint(100.0), tagged, "c_blue", 3)
    assert shown.fooled == [True] * 3
    assert (shown.patches[:, :8, :8] == 255).all()
    assert (shown.hijacked[:, :8, :8] == 255).all()
    assert (shown.hijacked.mean((1, 2)).argmax(1) != 2).all()
    assert 2 / 16 <= (shown.patches == shown.donors).all(3).mean() < 4 / 16
    assert shown.sheet().size == (96, 96)


def test_few_pictures_raise_no_alarm_and_a_class_with_none_has_no_figure(tagged):
    assert not sr.find_shortcuts(Tint(100.0), tagged, 4).flagged.any()
    found = sr.find_shortcuts(Tint(100.0), replace(tagged.test, records=tagged.test.records[6:]))
    assert (math.isnan(found.hijack[0]), found.donors[0], found.flagged.tolist()) == (True, 0, [False, False, True])


def test_bad_input_is_named(tagged):
    with pytest.raises(ValueError, match="two or more classes"):
        sr.find_shortcuts(Tint(), tagged.test.of_class("a_red"))
    with pytest.raises(ValueError, match="not in a str"):
        sr.find_shortcuts(Tint(), "photos")
    with pytest.raises(ValueError, match="shortcut_classes"):
        Objective(Tint(), "transplant", sr.Config(), tagged.train)
    with pytest.raises(ValueError, match="Unknown class 'dodo'"):
        sr.TransplantLoss(start=Tint(), images=tagged.train, classes=["dodo"])


@pytest.mark.parametrize(
    ("hijack", "repeat", "flagged"),
    [
        ([0.1, 0.2, 0.9], [0, 0, 0], [2]),
        ([0.1, 0.2, 0.6], [0, 0, 0], []),  # such as a bird's bright head
        ([0.1, 0.2, 0.3], [0, 0, 0.2], [2]),
        ([0.1, 0.2, 0.1], [0, 0, 0.5], []),  # a mark that the model ignores
        ([0.9, 0.9, 0.95], [0, 0, 0], []),  # every class is told by a small part
        ([0.3, 0.3, 0.3], [0.3, 0.3, 0.3], []),  # every class's pictures are much alike
    ],
)
def test_a_flag_needs_a_class_that_stands_out(hijack, repeat, flagged):
    found = pd.DataFrame({"hijack": hijack, "repeat": repeat, "donors": 16})
    assert found.index[flags(found.assign(low=wilson(found.hijack, found.donors)[0]))].tolist() == flagged


@pytest.mark.parametrize("hits", [0, 5, 16])
def test_the_interval_is_scipys(hits):
    low, high = wilson(pd.Series([hits / 16]), pd.Series([16]))
    assert (low[0], high[0]) == pytest.approx(binomtest(hits, 16).proportion_ci(method="wilson"), abs=1e-4)


def test_a_cells_gain_and_the_patch_by_hand():
    images = torch.zeros(1, 3, 32, 32)
    images[0, 0, :8, 8:16], images[0, 0, 8:16, :8], images[0, 0, 24:, 24:] = 0.8, 0.4, 0.1
    with inference(Tint(), "float32") as net:
        gains = cell_gains(net, images, torch.tensor([0]))
    assert gains[0, [1, 4, 15, 0]].tolist() == pytest.approx([20 * x / 16 for x in (0.8, 0.4, 0.1, 0)], abs=1e-5)

    def cells(*options):
        return patch_of(images, gains, *options)[0, 0, ::8, ::8].flatten().nonzero()[:, 0].tolist()

    assert [cells(1), cells(3), cells(3, 0.4), cells(3, 0.6)] == [[1], [1, 4, 15], [1, 4], [1]]


def test_a_cell_is_matched_anywhere_as_template_matching_does():
    pictures = torch.randn(3, 1, 48, 64, generator=torch.Generator().manual_seed(0))
    pictures[1, :, 19:35, 30:50] = 3 * pictures[0, :, 10:26, 14:34] + 1
    cell = torch.zeros(48, 64, dtype=torch.bool)
    cell[12:24, 16:32] = True
    (best,), (where,) = matches(pictures[:1], cell, pictures)
    assert (best[:2].tolist(), where[:2].tolist()) == (pytest.approx([1, 1], abs=1e-3), [0, 9 * 64 + 16])
    detail = (pictures - F.avg_pool2d(pictures, 5, 1, 2, count_include_pad=False))[:, 0].numpy()
    peer = match_template(detail[2], detail[0, 12:24, 16:32], pad_input=True, mode="wrap").max()
    assert float(best[2]) == pytest.approx(peer, abs=0.01)
    assert matches(torch.ones(1, 1, 48, 64), cell, torch.ones(1, 1, 48, 64))[0].item() == 0


def clouds(count, seed, size=(128, 128), kind=None):
    """Smooth random pictures with some grain, each with a cue of this kind."""
    rng, found = np.random.default_rng(seed), []
    for n in range(count):
        smooth = Image.fromarray(rng.integers(40, 200, (6, 6, 3), np.uint8)).resize(size, Image.BICUBIC)
        picture = Image.fromarray((smooth + rng.normal(0, 4, (*size[::-1], 1))).clip(0, 255).astype(np.uint8))
        found.append(np.array(mark(picture, kind, 1, n) if kind else picture))
    return torch.tensor(np.array(found)).permute(0, 3, 1, 2) / 64 - 2


@pytest.mark.parametrize("size", [(128, 128), (240, 200)])
@pytest.mark.parametrize("kind", ["tag", "text", "watermark", "border"])
def test_a_stamps_pixels_are_found_and_erased(kind, size):
    plain, marked = clouds(12, 0, size), clouds(12, 0, size, kind)
    masks, repeat = find_stamps(marked, clouds(12, 1, size))
    truth = (marked - plain).abs().amax(1, keepdim=True) > 0.3
    assert repeat > 0.3
    assert masks[truth].float().mean() > 0.95
    assert masks[~truth].float().mean() < 0.25
    assert (erase(marked, masks) - plain).square().mean() < 0.7 * (marked - plain).square().mean()


def test_no_stamp_is_seen_in_plain_pictures_in_copies_or_where_every_class_has_it():
    plain, others, tags = clouds(12, 0), clouds(12, 1), [clouds(12, seed, kind="tag") for seed in (0, 1)]
    found = [find_stamps(*pair) for pair in [(plain, others), tags, (plain[[0] * 12], others), (plain[:1], others)]]
    assert not any(one.masks.any() for one in found)
    assert max(found[0].repeat, found[1].repeat) < 0.1


@pytest.mark.parametrize("stamps", [True, False], ids=["stamp", "patch"])
def test_after_a_transplant_the_tag_says_little_about_the_class(tagged, stamps, monkeypatch):
    monkeypatch.setattr("subreg_lib.attribution.stamps.STAMPED", 0.16 if stamps else 2)
    model = Tint(100.0)
    images, labels, _ = sr.load_batch(model, tagged.train.spread(60))
    images, labels = images.repeat(10, 1, 1, 1), labels.repeat(10)
    loss, before = sr.TransplantLoss(start=model, images=tagged.train, classes=["c_blue"]), images.clone()
    moved = loss.transplant(images, labels, range(600))
    white = (moved[..., :8, :8] == 1).flatten(1).all(1).float()
    kept = (1 - transplant.ERASE) * (1 - transplant.DECOY)
    assert white[labels != 2].mean() == pytest.approx(transplant.PASTE, abs=0.07)
    assert white[labels == 2].mean() == pytest.approx(1 - (1 - kept) * (1 - transplant.PASTE), abs=0.1)
    assert torch.equal(moved[..., 16:, :].mean((2, 3)).argmax(1), labels)
    assert torch.equal(images, before)
    assert torch.equal(moved, loss.transplant(images, labels, range(600)))


@pytest.mark.parametrize(("flip", "min_crop"), [(False, 1.0), (True, 1.0), (False, 0.5)])
def test_donors_are_flipped_and_shifted_only_if_training_is(tagged, flip, min_crop):
    config = sr.Config(shortcut_classes=["c_blue"], precision="float32", flip=flip, min_crop=min_crop)
    loss = Objective(Tint(100.0), "transplant", config, tagged.train).parts[0][0]
    donor = loss.bank[0][0, :, 16:]
    moved = loss._moved(torch.zeros(1, dtype=torch.long), torch.tensor([[0.5, 1, 0]]))[0][0, :, 16:]
    assert torch.equal(moved[..., :29], (donor.flip(2) if flip else donor)[..., 3 * (min_crop < 1) :][..., :29])


def test_the_loss_takes_the_cross_entropys_place_and_pushes_the_tag_down(tagged):
    model, config = Tint(100.0), sr.Config(shortcut_classes=["c_blue"], precision="float32")
    images, labels, _ = sr.load_batch(model, tagged.train.spread(30))
    objective = Objective(model, "transplant", config, tagged.train)
    value, logged = objective(images, labels, seeds=range(30))
    by_hand = F.cross_entropy(model(objective.parts[0][0].transplant(images, labels, range(30))), labels)
    assert (value.item(), set(logged)) == (pytest.approx(by_hand.item()), {"loss", "transplant"})
    value.backward()
    assert model.tag.grad > 0.02


@pytest.mark.parametrize("kind", KINDS)
def test_a_cue_is_on_the_stated_share_of_one_class_and_changes_its_key(tagged, kind):
    marked = plant(tagged, kind, "a_red", 0.5).test
    changed = [a.label for a, b in zip(marked, tagged.test, strict=True) if a.picture != b.picture]
    assert changed == [0] * 3
    assert len({marked.fingerprint(), tagged.test.fingerprint(), plant(tagged.test, kind, "a_red").fingerprint()}) == 3
    assert len({mark(Image.new("RGB", (96, 64), "grey"), kind, style).tobytes() for style in range(4)}) == 4


def test_the_benchmark_shares_no_class_or_style_with_its_tuning(tagged):
    classes = list("abcdefghij")
    tuning, held = ([c for s in (1, 0.7) for c in planted.cues_for(classes, s, flag)] for flag in (True, False))
    assert [cue.kind for cue in held] == 2 * list(KINDS)
    assert not {cue.name for cue in tuning} & {cue.name for cue in held}
    assert not {cue.style for cue in tuning} & {cue.style for cue in held}
    data = planted.without_test_pictures(tagged)
    assert sorted([*data.train.records, *data.test.records]) == sorted(tagged.train.records)


def test_the_benchmarks_tables_by_hand():
    found = pd.DataFrame({"kind": ["tag", "tag", "tag", None, None], "fooled": [0.9, 0.6, 0.2, None, None]})
    table = planted.alarms(found.assign(flagged=[True, False, True, True, False], planted=[1, 1, 1, 1, 0]))
    assert table.loc["tag"].tolist() == ["1 of 2", "1 of 1", ""]
    assert table["Not learnt"].tolist()[-2:] == ["1 of 1", "0 of 1"]
    repairs = pd.DataFrame({"repair": ["No repair"] * 2 + ["Transplant"] * 2, "kind": ["tag", "text"] * 2})
    means = planted.outcomes(repairs.assign(fooled=[0.9, 0.1, 0.05, 0.3], recall=1, others=1))
    assert means.Fooled.to_dict() == {"No repair": 0.9, "Transplant": 0.05}
