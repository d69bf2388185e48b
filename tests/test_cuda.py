"""The same answers on a GPU. Skipped without one."""

import copy

import numpy as np
import pytest
import torch

import subreg_lib as sr
from tests import toys

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.mark.parametrize("method", ["smdl", "gradcam", "gradcam++", "scorecam", "rollout", "grad_eclip"])
def test_maps_match_the_cpus(method):
    model, images = toys.vit().double(), toys.pictures(2)
    on_cpu, on_gpu = (sr.explain(m, images, method=method) for m in (model, copy.deepcopy(model).cuda()))
    np.testing.assert_allclose([e.heatmap for e in on_gpu], [e.heatmap for e in on_cpu], atol=1e-4)


def test_ranking_gradient_matches_the_cpus():
    model, images = toys.vit().double(), toys.pictures(3, dtype=torch.float64)
    labels, subr = toys.predictions(model, images), sr.SubmodularRankingLoss(**toys.OPEN_GATE)
    expected = toys.gradient(subr(model, images, labels), model)
    actual = toys.gradient(subr(model.cuda(), images.cuda(), labels.cuda()), model)
    torch.testing.assert_close(actual.cpu(), expected)


@pytest.mark.parametrize("method", ["subr", "gc", "cgc", "mirror"])
def test_training_and_evaluation_run_at_the_automatic_precision(baseline, data, config, method):
    model = sr.train(baseline, data, method, config.replace(precision="auto"))
    assert next(model.parameters()).is_cuda
    assert sr.evaluate(model, data.test, 4).insertion.between(0, 1).all()
