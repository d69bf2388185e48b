"""A transform, a loss and an explainer from outside the library go all the way to `sr.compare`."""

import pytest
import torch

import subreg_lib as sr

GATE = {"min_confidence": 0, "threshold": 0.05, "max_area": 1, "pairs": 2}


def test_a_new_transform(baseline, data, config):
    upside_down = sr.Transform("upside_down", lambda x: x.flip(-2))

    trained = sr.train(baseline, data, sr.SubmodularRankingLoss(transforms=[upside_down], **GATE), config)
    rows = [sr.evaluate(model, data.test, 5, transforms=[upside_down]) for model in (baseline, trained)]
    table = sr.compare({"before": rows[0], "after": rows[1]}).loc["upside_down_quarter_iou"]
    assert table["mean"].tolist() == pytest.approx([r.upside_down_quarter_iou.mean() for r in rows])
    assert sr.read_run(trained).history.subr[1] > 0


def test_a_new_loss(baseline, data, config):
    def modest(model, images, labels):
        return 10 * model(images).square().mean()

    config = config.replace(epochs=3, lr=1e-2)
    control, trained = (sr.train(baseline, data, method, config) for method in ("baseline", modest))
    rows = {"control": sr.evaluate(control, data.test, metrics=())}
    rows["modest"] = sr.evaluate(sr.load_model(sr.read_run(trained).folder), data.test, metrics=())
    change = sr.compare(rows).loc["probability", "modest"]
    assert change.change + change.change_ci95 < 0
    assert sr.read_run(trained).folder.name.startswith("modest-")


def test_a_new_explainer(baseline, data):
    def saliency(model, images, targets):
        chosen = model(images.requires_grad_()).gather(1, targets[:, None])
        return torch.autograd.grad(chosen.sum(), images)[0].abs().sum(1)

    rows = {name: sr.evaluate(baseline, data.test, 6, method=m) for name, m in [("even", "uniform"), ("own", saliency)]}
    change = sr.compare(rows).change["epg", "own"]
    assert change == pytest.approx((rows["own"].epg - rows["even"].epg).mean())
    assert change != 0


def test_a_loss_that_takes_gradients_inside_adds_to_one_of_ours(baseline, data, config):
    def smooth(model, images, labels):
        images = images.clone().requires_grad_()
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return torch.autograd.grad(model(images).sum(), images, create_graph=True)[0].square().mean()

    history = sr.read_run(sr.train(baseline, data, ["gc", smooth], config)).history
    assert history.loss[1] == pytest.approx(history.cross_entropy[1] + 25 * history.gc[1] + history.smooth[1])
    with pytest.raises(ValueError, match="must return a tensor that holds one number"):
        sr.train(baseline, data, lambda model, images, labels: model(images), config)
