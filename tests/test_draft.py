from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import subreg_lib as sr
from subreg_lib.attribution import picking
from subreg_lib.attribution.draft import Draft
from subreg_lib.attribution.scores import ScoreWeights, margin
from subreg_lib.attribution.search import greedy_search
from subreg_lib.attribution.views import Views, hide
from subreg_lib.models import runtime
from subreg_lib.models.prompts import add_prompts
from subreg_lib.models.runtime import inference
from tests import reference, toys
from tests.toys import FLOAT32

DRAFT = {"search": "draft", **FLOAT32}


def blobs(seed, count, size=32):
    """Regions that cut across patches."""
    centres = torch.rand(count, 2, generator=torch.Generator().manual_seed(seed)) * size
    pixels = torch.cartesian_prod(torch.arange(size), torch.arange(size)).float()
    return torch.cdist(pixels, centres).argmin(1).view(size, size)


def estimates(model, images, regions, seed=0, skipped=0):
    """For a random view of each image: its Views, keep, candidates, and the drafted change in class 0's margin."""
    with inference(model, "auto") as net:
        views = Views(net, images, torch.zeros(len(images), dtype=torch.long), regions, 0.0)
        generator = torch.Generator().manual_seed(seed)
        keep, candidates = (torch.rand(views.pixels.shape, generator=generator) < chance for chance in (0.5, 0.7))
        candidates &= views.pixels > 0
        image = torch.arange(len(images))
        logits, gains = Draft.of(views, skipped).gains(image, keep, candidates, partial(margin, targets=0 * image))
        torch.testing.assert_close(logits, views.logits(image, keep))
    return views, keep, candidates, gains


@pytest.mark.parametrize(("aligned", "skipped"), [(True, 0), (False, 1)])
@pytest.mark.parametrize("variant", toys.VARIANTS)
def test_estimates_are_the_plain_twins(variant, aligned, skipped):
    model = toys.vit(variant, depth=4).double()
    size, patch = model.patch_embed.img_size[0], model.patch_embed.patch_size[0]
    images = toys.pictures(2, (size, size), dtype=torch.float64)
    regions = [toys.grid(side, size) if aligned else blobs(side, 2 * side, size) for side in (2, 4)]
    views, keep, candidates, gains = estimates(model, images, torch.stack(regions), skipped=skipped / 4)
    for i, region in candidates.nonzero()[:8].tolist():
        both = torch.stack([keep[i], keep[i] ^ (torch.arange(keep.shape[1]) == region)])
        view, candidate = hide(images[[i, i]], views.regions[[i, i]], both, views.fill)
        patches = F.max_pool2d((views.regions[i] == region)[None].float(), patch).flatten().nonzero()[:, 0]
        score = partial(margin, targets=torch.tensor([0]))
        expected = reference.drafted_gain(model, view, candidate, patches + model.num_prefix_tokens, score, skipped)
        assert float(gains[i, region]) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("prompts", [None, "shallow", "deep"])
@pytest.mark.parametrize("options", [{}, {"global_pool": "avg"}, {"global_pool": "map"}, {"reg_tokens": 2}])
def test_estimates_of_small_changes_follow_the_real_ones(options, prompts):
    model = toys.vit(**options).double()
    if prompts:
        add_prompts(model, 3, deep=prompts == "deep")
    faint = 0.01 * toys.pictures(1, dtype=torch.float64)
    views, keep, candidates, gains = estimates(model, faint, toys.grid(4)[None])
    toggled = keep ^ torch.eye(16, dtype=torch.bool)
    with torch.no_grad():
        real = margin(
            views.logits(torch.zeros(17, dtype=torch.long), torch.cat([keep, toggled])), torch.zeros(17).long()
        )
    real, drafted = (real[1:] - real[0])[candidates[0]], gains[candidates]
    assert (drafted - real).norm() < 0.25 * real.norm()


@pytest.mark.parametrize("weights", [(1, 1, 1), (1, 0, 0), (0, 1, 0), (0, 0, 1), (2, 0.5, 0.1)])
@pytest.mark.parametrize(
    "regions", ["grid", "slico", torch.stack([blobs(0, 2), blobs(1, 9)])], ids=["grid", "slico", "own"]
)
def test_every_reported_score_is_a_real_forward_pass(weights, regions):
    model, images = toys.vit(), F.interpolate(toys.pictures(2, (8, 8)), size=32, mode="bicubic")
    for image, e in zip(images, sr.explain(model, images, regions=regions, weights=weights, **DRAFT), strict=True):
        order = e.order.tolist()
        assert (sorted(order), e.search) == (np.unique(e.regions).tolist(), "draft")
        with torch.no_grad():
            subsets = [order[:n] for n in range(len(order) + 1)]
            _, kept, removed = reference.psi(model, image, torch.from_numpy(e.regions), subsets, e.target)
        assert e.path.kept == pytest.approx(kept.numpy(), abs=1e-5)
        assert e.path.removed == pytest.approx(removed.numpy(), abs=1e-5)


def test_with_everything_verified_and_no_look_ahead_it_is_the_exact_search(monkeypatch):
    for name, value in {"ROUNDS": (1, 15), "TOLERANCE": -100, "MINOR": 0, "FAR_AHEAD": (0, 0)}.items():
        monkeypatch.setattr(picking, name, value)
    model, images = toys.vit().double(), toys.pictures(3)
    exact, drafted = (sr.explain(model, images, search=search) for search in ("exact", "draft"))
    assert [e.order.tolist() for e in drafted] == [e.order.tolist() for e in exact]


def kept_rounds(monkeypatch, claimed, real):
    """The regions that each round of a first step runs, and its winner, given the drafted and the real gains."""
    draft = SimpleNamespace(views=SimpleNamespace(pixels=torch.ones(1, 16), net=SimpleNamespace(dtype=torch.float64)))
    picker, candidates = picking.DraftPicker(draft, ScoreWeights(1, 1, 0)), torch.ones(1, 16, dtype=torch.bool)
    picker.gain[picking.KEPT, 0], picker.age = torch.tensor(claimed), 0 * picker.age
    step, rounds = picking.Step(draft.views, ~candidates, None), []

    def run(wanted):
        new = wanted & step.score.isnan()
        rounds.append(new.nonzero()[:, 2].tolist())
        step.score[new] = torch.tensor(real).double()[rounds[-1]]

    monkeypatch.setattr(step, "run", run)
    winner = picker.best(step, candidates)
    return [one for one in rounds if one], int(winner.int().argmax())


FALLING = [1 - n / 100 for n in range(16)]


@pytest.mark.parametrize(
    ("claimed", "real", "rounds", "winner"),
    [
        ([1.0] + [0] * 15, [0.9] + [0] * 15, [[0]], 0),
        ([0.01 * x for x in FALLING], [0.0] + [1] * 15, [[0]], 0),
        ([1, 0.6] + [0] * 14, [0.5, 0.7] + [0] * 14, [[0], [1]], 1),
        (FALLING, [0.1, 0.2] + [0] * 14, [[0], [1, 2], [3, 4]], 1),
        (FALLING, [n / 100 for n in range(16)], [[0], [1, 2], [3, 4], [5, 6, 7, 8, 9]], 9),
    ],
    ids=["confirmed", "little at stake", "one rival", "ranked well", "ranked badly"],
)
def test_rivals_are_run_only_while_they_might_win(monkeypatch, claimed, real, rounds, winner):
    assert kept_rounds(monkeypatch, claimed, real) == (rounds, winner)


def test_removed_views_that_decide_nothing_are_run_together_and_only_for_deletion(monkeypatch):
    model, sizes, logits = toys.vit().double(), [], Views.logits
    monkeypatch.setattr(Views, "logits", lambda self, at, keep: sizes.append(len(at)) or logits(self, at, keep))
    with inference(model) as net:
        views = Views(net, toys.pictures(1), torch.tensor([0]), toys.grid(4)[None], 0.0)
        (bare,) = greedy_search(views, search := sr.Search("draft", weights=(1, 1, 0)), deletion=False)
        without = sizes.copy()
        (whole,) = greedy_search(views, search)
    assert sizes == [*without, *without, 17]
    assert np.isnan(bare.removed).all()
    assert np.isfinite(whole.removed).all()


def test_it_is_nearly_as_good_as_greedy_with_far_fewer_passes(monkeypatch):
    model, images, passes = toys.vit(img_size=48).double(), toys.pictures(8, (48, 48)), []
    embed = Views.tokens
    monkeypatch.setattr(
        Views, "tokens", lambda self, image, keep: passes.append(len(image)) or embed(self, image, keep)
    )
    found = {}
    for search in ("exact", "draft"):
        passes.clear()
        explanations = sr.explain(model, images, grid=6, search=search)
        found[search] = np.mean([e.insertion - e.deletion for e in explanations]), sum(passes)
    assert found["draft"][0] > 0.95 * found["exact"][0] > 0.3
    assert found["draft"][1] < found["exact"][1] / 4


def test_batches_chunks_early_stop_and_grad_modes_change_nothing():
    model, images = toys.vit().double(), toys.pictures(3)
    whole = sr.explain(model, images, search="draft", threshold=0.5)
    with torch.inference_mode():
        singles = [sr.explain(model.requires_grad_(False), image, search="draft", chunk=1) for image in images]
    assert [e.order.tolist() for e in singles] == [e.order.tolist() for e in whole]
    for short in sr.explain(model, images, search="draft", threshold=0.5, early_stop=True):
        assert short.order.tolist() == short.selected.tolist()
    assert torch.is_grad_enabled()


@pytest.mark.parametrize("options", [{"precision": "bfloat16"}, {"fill": "mean"}])
def test_flat_images_huge_logits_and_bfloat16_give_a_whole_finite_order(options):
    model = toys.vit()
    model.head.weight.data *= 100
    for e in sr.explain(model, torch.cat([toys.pictures(1), torch.zeros(1, 3, 32, 32)]), search="draft", **options):
        assert sorted(e.order) == list(range(16))
        assert np.isfinite(e.heatmap).all()
    assert all(p.grad is None for p in model.parameters())


def test_an_image_that_is_not_whole_patches():
    for pad in (False, True):
        model = toys.vit("dynamic size", dynamic_img_pad=True) if pad else toys.vit(img_size=(36, 28))
        assert sorted(sr.explain(model, toys.pictures(1, (36, 28))[0], grid=3, **DRAFT).order) == list(range(9))


def test_crowded_patches_are_drafted_as_any_model_is():
    model, image = toys.vit(), toys.pictures(1)
    with inference(model, "float32") as net:
        drafts = [Draft.of(Views(net, image, torch.tensor([0]), toys.grid(side)[None], 0.0)) for side in (16, 32)]
    assert (drafts[0].crowding, drafts[1]) == (16, None)
    assert len(sr.explain(model, image[0], grid=17, threshold=0, early_stop=True, **DRAFT).order) == 1


def test_the_loss_is_the_transcriptions_along_the_drafted_path(monkeypatch):
    model, images = toys.vit().double(), toys.pictures(3, dtype=torch.float64)
    labels = toys.predictions(model, images)

    def drafted(model, image, regions, target, weights, stop_at):
        e = sr.explain(model, image, search="draft", threshold=stop_at, early_stop=True)
        return e.order.tolist(), e.path.kept[1:].tolist(), None

    monkeypatch.setattr(reference, "search", drafted)
    expected = reference.ranking_loss(model, images, toys.grid(4).expand(3, -1, -1), labels, **toys.OPEN_GATE)
    actual = sr.SubmodularRankingLoss(search="draft", **toys.OPEN_GATE)(model, images, labels)
    assert actual.item() == pytest.approx(expected.item())
    torch.testing.assert_close(toys.gradient(actual, model), toys.gradient(expected, model))


def test_evaluate_drafts_stops_early_and_says_so(precise, data, tmp_path):
    baseline, options = precise, {"limit": 4, "threshold": 0.3, "cache": tmp_path}
    exact, whole = (sr.evaluate(baseline, data.test, search=search, **options) for search in ("exact", "draft"))
    short = sr.evaluate(baseline, data.test, early_stop=True, **options)
    assert [rows.search[0] for rows in (exact, whole, short)] == ["exact", "draft", "exact, early stop"]
    images = sr.load_batch(baseline, data.test.spread(4)).images
    assert whole.insertion.tolist() == pytest.approx(
        [e.insertion for e in sr.explain(baseline, images, search="draft")]
    )
    assert not {"insertion", "quarter_iou"} & set(short)
    assert short[["flip_iou", "area", "pointing_game"]].equals(exact[["flip_iou", "area", "pointing_game"]])
    with pytest.raises(ValueError, match="no whole curve"):
        sr.evaluate(baseline, data.test, early_stop=True, metrics=["faithfulness"])


def test_a_gpus_chunk_shrinks_with_its_free_memory():
    vit_l = runtime.SAVED_A_BLOCK * 24 * 1024 * 2
    assert runtime.gpu_tokens(80 * 10**9, vit_l) == runtime.GPU_TOKENS
    assert runtime.gpu_tokens(3 * 1000 * vit_l, vit_l) == 4 * 1000
