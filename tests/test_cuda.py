"""The same answers on a GPU. Skipped without one."""

import copy
from functools import partial

import numpy as np
import pytest
import torch

import subreg_lib as sr
from tests import toys

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.mark.parametrize("method", ["smdl", "gradcam", "gradcam++", "scorecam", "rollout", "grad_eclip"])
def test_maps_match_the_cpus(method):
    model, images = toys.vit().double(), toys.pictures(2)
    on_cpu, on_gpu = (
        sr.explain(m, images, method=method, search="exact") for m in (model, copy.deepcopy(model).cuda())
    )
    np.testing.assert_allclose([e.heatmap for e in on_gpu], [e.heatmap for e in on_cpu], atol=1e-4)


@pytest.mark.parametrize("regions", ["grid", "slico"])
@pytest.mark.parametrize("variant", ["plain", "average", "registers"])
def test_the_drafted_order_matches_the_cpus_and_bfloat16_gives_a_whole_one(variant, regions):
    model, images = toys.vit(variant), torch.nn.functional.interpolate(toys.pictures(3, (8, 8)), 32, mode="bicubic")
    search = partial(sr.explain, images=images, search="draft", regions=regions)
    on_cpu, on_gpu = search(copy.deepcopy(model).double()), search(copy.deepcopy(model).double().cuda())
    assert [e.order.tolist() for e in on_gpu] == [e.order.tolist() for e in on_cpu]
    assert all(sorted(e.order) == np.unique(e.regions).tolist() for e in search(model.cuda(), precision="bfloat16"))


@pytest.mark.parametrize("make", [toys.resnet, lambda: torch.nn.Sequential(toys.vit())], ids=["resnet", "wrapped"])
def test_any_models_drafted_order_matches_the_cpus(make):
    search = partial(sr.explain, images=toys.pictures(3), fill=0.0)
    on_cpu, on_gpu = search(make().double()), search(make().double().cuda())
    assert [e.order.tolist() for e in on_gpu] == [e.order.tolist() for e in on_cpu]
    assert all(sorted(e.order) == list(range(16)) for e in search(make().cuda(), precision="bfloat16"))


def test_waits_for_the_gpu_do_not_grow_with_the_candidates():
    model, waits = toys.vit(img_size=64).cuda(), []
    for grid in (4, 8):
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with pytest.warns(UserWarning, match="synchroniz") as caught:
                sr.explain(model, toys.pictures(1, (64, 64)), search="exact", grid=grid, threshold=0, early_stop=True)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        waits.append(len(caught))
    assert waits[1] < waits[0] + 10  # for 48 more candidates


@pytest.mark.parametrize("search", ["exact", "draft"])
def test_ranking_gradient_matches_the_cpus(search):
    model, images = toys.vit().double(), toys.pictures(3, dtype=torch.float64)
    labels, subr = toys.predictions(model, images), sr.SubmodularRankingLoss(search=search, **toys.OPEN_GATE)
    expected = toys.gradient(subr(model, images, labels), model)
    actual = toys.gradient(subr(model.cuda(), images.cuda(), labels.cuda()), model)
    torch.testing.assert_close(actual.cpu(), expected)


@pytest.mark.parametrize("method", ["subr", "gc", "cgc", "mirror"])
def test_training_and_evaluation_run_at_the_automatic_precision(baseline, data, config, method):
    model = sr.train(baseline, data, method, config.replace(precision="auto"))
    assert next(model.parameters()).is_cuda
    assert sr.evaluate(model, data.test, 4).insertion.between(0, 1).all()
