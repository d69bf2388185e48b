"""The faster passes with fixed weights give PyTorch's own results, on whichever CPU this runs."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import subreg_lib as sr
from subreg_lib.models import kernels
from subreg_lib.models.runtime import inference
from tests import toys

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="PyTorch has no oneDNN here")
CPU = torch.device("cpu"), torch.float32


@pytest.fixture
def products(monkeypatch):
    """Every layer takes the fast route. The list grows by one for each product."""
    calls, real = [], kernels._product
    monkeypatch.setattr(kernels, "GAINS", True)
    monkeypatch.setattr(kernels, "MIN_PRODUCTS", 1)
    monkeypatch.setattr(kernels, "_product", lambda *args: calls.append(1) or real(*args))
    return calls


LAYOUTS = {
    "plain": lambda x: x,
    "transposed": lambda x: x.mT.contiguous().mT,
    "strided": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "expanded": lambda x: x[:1].expand_as(x),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("shape", [(5, 7), (2, 3, 7), (2, 3, 4, 7)])
@pytest.mark.parametrize("bias", [True, False])
def test_outputs_and_input_gradients_are_pytorchs(products, layout, shape, bias):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(7, 9, bias), nn.ELU(inplace=True), nn.Linear(9, 4)), torch.randn(shape)
    model[0].weight.data, x = layout(model[0].weight.data), layout(x).requires_grad_()
    with kernels.fast_linear(*CPU):
        ours = model(x)
    torch.testing.assert_close(ours, theirs := model(x))
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (ours, theirs)))
    assert len(products) == 4


def test_a_weight_that_depends_on_the_picture_keeps_its_gradient(products):
    x = torch.tensor([[1.0, 2.0]], requires_grad=True)
    with kernels.fast_linear(*CPU):
        assert torch.autograd.grad(F.linear(x, weight=3 * x), x)[0].tolist() == [[6, 12]]
    assert not products


def test_autocast_still_casts(products):
    with torch.autocast("cpu", torch.bfloat16), kernels.fast_linear(*CPU):
        assert nn.Linear(3, 2)(torch.ones(1, 3)).dtype == torch.bfloat16


@pytest.mark.parametrize("search", ["exact", "draft"])
@pytest.mark.parametrize("hooked", [False, True])
def test_a_search_uses_them_and_reports_the_models_own_probabilities(products, search, hooked):
    model, images = toys.vit(), toys.pictures(1)
    if hooked:  # which gets the draft for any classifier
        model.blocks[0].register_forward_hook(lambda *_: None)
    (e,) = sr.explain(model, images, search=search, precision="float32")
    assert len(products) > 50
    assert e.path.kept[-1] == pytest.approx(model(images).softmax(1).max().item(), abs=1e-5)


def test_the_ranking_loss_still_reaches_the_weights(products):
    model, images = toys.vit(), toys.pictures(2)
    loss = sr.SubmodularRankingLoss(threshold=0.1, min_confidence=0, max_area=1, precision="float32")
    loss(model, images, toys.predictions(model, images)).backward()
    assert products
    assert model.blocks[0].mlp.fc1.weight.grad.any()


def test_a_search_under_autocast_casts_each_weight_once():
    model, casts = toys.resnet(), []
    weight = model.get_classifier().weight

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            casts.append(func is torch.ops.aten._to_copy.default and args[0].data_ptr() == weight.data_ptr())
            return func(*args, **kwargs or {})

    with Watch():
        sr.explain(model, toys.pictures(1), target=0, grid=3, search="exact", precision="bfloat16")
    assert sum(casts) == 1


def test_kept_casts_do_not_cut_the_graph_of_a_later_pass():
    model, images = toys.resnet(), toys.pictures(2)

    def reaches_every_weight(logits):
        return None not in torch.autograd.grad(logits.sum(), [*model.parameters()], allow_unused=True)

    with torch.autocast("cpu", torch.bfloat16):  # the caller's, whose cache outlives the block
        with inference(model, "bfloat16") as net:
            net.predict(images)
            with torch.enable_grad():
                assert reaches_every_weight(net(images))
        assert reaches_every_weight(model(images))


def test_kept_casts_do_not_outlive_a_change_of_the_weights():
    model, images = toys.resnet(), toys.pictures(2)
    head = model.get_classifier()
    nn.init.zeros_(head.bias)
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        before = model(images)
        head.weight *= 2
        with inference(model, "bfloat16") as net:
            torch.testing.assert_close(net.predict(images), 2 * before.float(), rtol=0, atol=0.1 * before.abs().max())
        head.weight *= 0
        assert not model(images).any()
