"""Models that return probabilities, one logit or independent labels, or that have no trained head."""

import copy
import os

import numpy as np
import pytest
import scipy.special
import timm
import torch
import torch.nn.functional as F
import transformers
from pytorch_grad_cam.utils.model_targets import BinaryClassifierOutputTarget
from safetensors.torch import save_file
from torch import nn

import subreg_lib as sr
from subreg_lib.models.averaging import MirrorAveraged
from subreg_lib.models.heads import class_ids, heads, output_indices
from subreg_lib.models.loading import model_digest
from subreg_lib.models.runtime import Classifier
from tests import peers, toys
from tests.test_models_families import GRID, HUB_VIT, assert_same, heat, hub, lively


class Then(nn.Module):
    def __init__(self, model, step):
        super().__init__()
        self.model, self.step = model, step

    def forward(self, images):
        return self.step(self.model(images))


def in_the_head(model):
    model = copy.deepcopy(model)
    model.head = nn.Sequential(model.head, nn.Softmax(1))
    return model


ENDINGS = {
    "module": (5, lambda model: nn.Sequential(model, nn.Softmax(1))),
    "in the head": (5, in_the_head),
    "function": (5, lambda model: Then(model, lambda z: F.softmax(z, dim=-1))),
    "logarithm": (5, lambda model: Then(model, lambda z: z.log_softmax(1))),
    "dictionary": (5, lambda model: Then(model, lambda z: {"logits": z, "probabilities": z.softmax(1)})),
    "squeezed": (5, lambda model: Then(model, torch.squeeze)),
    "sigmoid": (1, lambda model: nn.Sequential(model, nn.Sigmoid())),
    "squeezed sigmoid": (1, lambda model: Then(model, lambda z: torch.sigmoid(input=z).squeeze())),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_last_softmax_or_sigmoid_gives_the_logits_answer(ending):
    outputs, wrap = ENDINGS[ending]
    model, images = toys.vit(num_classes=outputs).double(), toys.pictures(3, dtype=torch.float64)
    model.head.weight.data *= 100  # so that the probabilities round to 0 and 1
    net = Classifier(wrap(model))
    for part in (images, images[:1]):
        torch.testing.assert_close(net(part), Classifier(model)(part))
    assert_same(heat(wrap(model), images), heat(model, images))
    model.head.weight.data /= 100
    ours, bare = (sr.explain(one, images[0], fill=0.0, grid=3) for one in (wrap(model), model))
    assert (ours.order.tolist(), ours.insertion) == (bare.order.tolist(), pytest.approx(bare.insertion))


@pytest.mark.parametrize(
    "step",
    [
        lambda z: z.exp() / z.exp().sum(1, keepdim=True),
        lambda z: z - z.logsumexp(1, keepdim=True),
        lambda z: 1 / (1 + (-z).exp()),
        lambda z: z.softmax(1)[:, 1],
        lambda z: z.softmax(1).log(),
        lambda z: (z.softmax(1) + (2 * z).softmax(1)) / 2,
        lambda z: torch.cat([1 - z[:, :1].sigmoid(), z[:, :1].sigmoid()], 1),
        torch.sigmoid_,
        lambda z: torch.from_numpy(scipy.special.softmax(z.float().numpy(), 1)),
    ],
)
def test_probabilities_with_no_logits_behind_them_are_refused(step):
    with pytest.raises(ValueError, match="logits cannot be recovered"):
        sr.explain(Then(toys.vit(), step), toys.pictures(2), fill=0.0)


def test_gates_inside_a_model_are_not_its_ending():
    model, images = lively(lambda: timm.create_model("test_efficientnet")), toys.pictures(2)
    model.classifier.weight.data.zero_()
    model.classifier.bias.data.fill_(0.5)
    assert Classifier(model)(images).equal(model(images))


@pytest.mark.parametrize("method", peers.CAMS)
@pytest.mark.parametrize("target", [0, 1])
def test_one_logit_has_pytorch_grad_cams_binary_maps(target, method):
    model, images = toys.vit(num_classes=1), toys.pictures(3)
    expected = peers.maps(model, images, [BinaryClassifierOutputTarget(target)] * 3, "blocks.1.norm1", GRID, method)
    assert_same(heat(model, images, method, target=target), expected)


@pytest.mark.parametrize("search", ["exact", "draft"])
def test_one_logit_is_searched_as_two_classes(search):
    model, twin, image = toys.vit(num_classes=1).double(), toys.vit(num_classes=2).double(), toys.pictures(1)[0]
    twin.load_state_dict(
        {k: torch.cat([-v, v]) / 2 if k.startswith("head") else v for k, v in model.state_dict().items()}
    )
    for target in (0, 1):
        ours, theirs = (sr.explain(one, image, target=target, search=search) for one in (model, twin))
        assert (ours.order.tolist(), ours.insertion) == (theirs.order.tolist(), pytest.approx(theirs.insertion))


@pytest.mark.parametrize("family", ["timm", "transformers"])
def test_one_logit_is_trained_evaluated_saved_and_exported(family, data, config, tmp_path):
    model = toys.vit(num_classes=1) if family == "timm" else lively(lambda: hub("ViT", **HUB_VIT, num_labels=1))
    sr.set_preprocessing(model, 32, 0.5, 0.5)
    two, images = data.keep_classes(data.classes[:2]), toys.pictures(2)
    trained = sr.train(model, two, "cgc", config)
    rows = sr.evaluate(trained, two.test, 2, metrics=(), **toys.FLOAT32)
    output = trained(sr.load_batch(trained, two.test.spread(2)).images)
    positive = getattr(output, "logits", output).detach().sigmoid()[:, 0]
    np.testing.assert_allclose(rows.probability, positive.maximum(1 - positive), atol=1e-4)
    for folder in (sr.read_run(trained).folder, sr.export(trained, tmp_path / "export")):
        loaded = sr.load_model(folder, device="cpu")
        assert (heads(loaded)[0].out_features, class_ids(loaded)) == (1, two.classes)
        torch.testing.assert_close(Classifier(loaded)(images), Classifier(trained)(images))
    swapped = sr.train(trained, data.keep_classes(two.classes[::-1]), "baseline", config.replace(lr=1e-12))
    torch.testing.assert_close(Classifier(swapped)(images), Classifier(trained)(images).flip(1))


def declared(model):
    sr.set_multi_label(model)
    return model


MULTI_LABEL = {
    "declared": lambda: declared(toys.vit()),
    "keyword": lambda: toys.vit(multi_label=True),
    "wrapped": lambda: nn.Sequential(declared(toys.vit())),
    "averaged": lambda: MirrorAveraged(declared(toys.vit())),
    "sigmoid": lambda: declared(nn.Sequential(toys.vit(), nn.Sigmoid())),
    "transformers": lambda: lively(lambda: hub("ViT", **HUB_VIT, problem_type="multi_label_classification")),
}


@pytest.mark.parametrize("name", MULTI_LABEL)
def test_independent_labels_get_sigmoid_scores(name):
    net, targets = Classifier(model := MULTI_LABEL[name]()), torch.tensor([4, 0, 2])
    logits = net(toys.pictures(3))
    torch.testing.assert_close(net.probabilities(logits), logits.sigmoid())
    scores = net.for_targets(logits, targets).softmax(1)
    torch.testing.assert_close(scores[range(3), targets], logits.sigmoid()[range(3), targets])
    before = model_digest(model)
    sr.set_multi_label(model, False)
    assert model_digest(model) != before


def test_independent_labels_are_declared_exported_and_not_trained_as_one(data, config, tmp_path):
    with pytest.raises(ValueError, match="set_multi_label"):
        heat(nn.Sequential(toys.vit(), nn.Sigmoid()), toys.pictures(1))
    model = sr.load_model(sr.export(toys.vit(multi_label=True), tmp_path / "export"), device="cpu")
    assert Classifier(model).multi_label
    with pytest.raises(ValueError, match="labels are independent"):
        sr.train(model, data, "baseline", config)


@pytest.mark.parametrize("method", ["smdl", "gradcam", "rollout"])
def test_a_model_with_no_head_is_refused(method):
    with pytest.raises(ValueError, match="no classification head"):
        heat(toys.vit(num_classes=0), toys.pictures(1), method)


def test_other_models_with_no_head_are_refused():
    bare = [timm.create_model(name, num_classes=0) for name in ("test_resnet", "shvit_s1")]
    for model in (*bare, hub("ViT", **HUB_VIT, num_labels=0)):
        with pytest.raises(ValueError, match="no classification head"):
            heat(model, toys.pictures(1), target=None)
    with pytest.raises(ValueError, match="must return"):
        heat(transformers.ViTModel(transformers.ViTConfig(**HUB_VIT)), toys.pictures(1))


@pytest.mark.parametrize("stale", [0, 1000])
def test_a_replaced_head_is_counted_and_not_its_old_size(stale):
    model = toys.vit(num_classes=stale)
    model.head = nn.Linear(24, 3)
    assert sr.explain(model, toys.pictures(1)[0], target=2, method="gradcam").label == "class 2"
    with pytest.raises(ValueError, match="between 0 and 2"):
        heat(model, toys.pictures(1), target=3)


@pytest.mark.parametrize("family", ["timm", "transformers"])
def test_a_head_that_the_checkpoint_lacks_is_not_explained_until_it_is_trained(family, data, config, tmp_path):
    if family == "timm":
        save_file(toys.vit(num_classes=1000).state_dict(), file := tmp_path / "public.safetensors")
        model = sr.load_model(
            "vit_tiny_patch16_224", pretrained_cfg_overlay={"file": file, "custom_load": False}, **toys.SMALL
        )
    else:
        transformers.ViTModel(transformers.ViTConfig(**HUB_VIT)).save_pretrained(tmp_path)
        sr.set_preprocessing(model := sr.load_model(tmp_path), 32, 0.5, 0.5)
    with pytest.raises(ValueError, match="head is random"):
        heat(model, toys.pictures(1))
    with pytest.raises(ValueError, match="head is random"):
        sr.evaluate(model, data.test, 2)
    heat(sr.train(model, data, "baseline", config), toys.pictures(1))
    heads(model)[0].weight.data += 1e-3  # as the user's own loop would
    heat(model, toys.pictures(1))


def test_a_wrapper_is_not_matched_by_position_against_its_models_names():
    model = toys.vit(num_classes=2, classes=["dog", "cat"])
    assert output_indices(nn.Sequential(model, nn.Softmax(1)), ["cat", "dog"], 2) == [1, 0]
    with pytest.raises(ValueError, match="do not cover"):
        output_indices(Then(model, torch.clone), ["cat", "dog"], 2)


def test_only_the_classifier_of_a_clip_model_is_its_head():
    model = hub("CLIP", vision_config=HUB_VIT)
    assert heads(model) == [model.classifier]


@pytest.mark.parametrize("umask", [0o022, 0o077])
@pytest.mark.parametrize("make", [toys.vit, lambda: hub("ViT", **HUB_VIT)])
def test_exported_files_are_as_readable_as_the_umask_allows(make, umask, tmp_path):
    sr.set_preprocessing(model := make(), 32, 0.5, 0.5)
    before = os.umask(umask)
    try:
        folder = sr.export(model, tmp_path / "export")
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o666 & ~umask}
    assert folder.stat().st_mode & 0o777 == 0o777 & ~umask
