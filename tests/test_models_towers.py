"""The ViT draft on other libraries' ViTs and on wrapped ones, and zero-shot classifiers."""

import copy
from functools import partial

import numpy as np
import pytest
import tokenizers
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torchvision import models

import subreg_lib as sr
from subreg_lib.attribution.draft import Draft
from subreg_lib.attribution.scores import margin
from subreg_lib.attribution.views import Views
from subreg_lib.models.averaging import MirrorAveraged
from subreg_lib.models.prompts import add_prompts
from subreg_lib.models.runtime import inference
from tests import toys
from tests.test_draft import estimates
from tests.test_models_families import HUB_VIT, TINY, Lightning, hub, lively

VITS = {name: partial(hub, name, **HUB_VIT) for name in ("ViT", "DeiT", "ViTMSN", "IJepa", "Dinov2")}
VITS |= {name: partial(hub, name, vision_config=HUB_VIT) for name in ("CLIP", "Siglip")}
VITS["registers"] = partial(hub, "Dinov2WithRegisters", layerscale_value=0.5, **HUB_VIT)
VITS["torchvision"] = partial(models.VisionTransformer, 32, 8, 2, 2, 24, 48, num_classes=5)


def draft_of(model, precision="auto"):
    with inference(model, precision) as net:
        return Draft.of(Views(net, toys.pictures(1), torch.tensor([0]), toys.grid(4)[None], 0.0))


@pytest.mark.parametrize("name", VITS)
def test_estimates_of_small_changes_follow_the_real_ones(name):
    model = lively(VITS[name]).double()
    views, keep, candidates, gains = estimates(model, 0.003 * toys.pictures(1).double(), toys.grid(4)[None])
    with torch.no_grad():
        first = torch.zeros(17, dtype=torch.long)
        real = margin(views.logits(first, torch.cat([keep, keep ^ torch.eye(16, dtype=torch.bool)])), first)
    real = (real[1:] - real[0])[candidates[0]]
    assert (gains[candidates] - real).norm() < 0.35 * real.norm()
    assert draft_of(model.float(), "bfloat16")


@pytest.mark.parametrize("variant", ["plain", "average", "distilled", "prompts"])
def test_a_wrapped_vit_is_drafted_as_the_bare_one_is(variant):
    model, images = toys.vit("plain" if variant == "prompts" else variant).double(), toys.pictures(2)
    if variant == "prompts":
        add_prompts(model, 3, deep=True)
    wrapped = nn.Sequential(Lightning(model, lambda x: 2 * x), nn.Softmax(1))
    ours = sr.explain(wrapped, images / 2, search="draft", fill=0.0)
    for e, bare in zip(ours, sr.explain(model, images, search="draft", fill=0.0), strict=True):
        assert e.order.tolist() == bare.order.tolist()
        np.testing.assert_allclose(e.path.kept, bare.path.kept, atol=1e-9)
    assert not any("forward" in vars(module) for module in wrapped.modules())


class Both(nn.Module):
    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = first, second

    def forward(self, images):
        return self.first(images) + self.second(images)


class Frozen(Lightning):
    @torch.no_grad()
    def forward(self, images):
        return self.model(images)


def hooked(model):
    model.blocks[0].register_forward_hook(lambda _, __, x: 2 * x)
    return model


@pytest.mark.parametrize(
    "wrap",
    [
        hooked,
        MirrorAveraged,
        lambda model: Both(model, copy.deepcopy(model)),
        lambda model: Lightning(model, lambda x: x.flip(-1)),
        lambda model: Lightning(model, lambda x: x.mT),
        lambda model: Lightning(model, lambda x: F.interpolate(x[..., 4:-4, 4:-4], 32)),
        Frozen,
    ],
)
def test_what_the_blocks_alone_do_not_explain_is_drafted_as_any_model_is(wrap):
    model = wrap(toys.vit())
    assert draft_of(model, "float32") is None
    assert sorted(sr.explain(model, toys.pictures(1)[0], search="draft", fill=0.0, grid=2).order) == [0, 1, 2, 3]


def checkpoint(kind, folder, words):
    """A folder as the hub has them, with random weights."""
    vocabulary = {word: i for i, word in enumerate(["?", "<pad>", "<end>", *words])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("$A <end>", special_tokens=[("<end>", 2)])
    tokenizer = transformers.TokenizersBackend(tokenizer_object=tokenizer, pad_token="<pad>")
    text = TINY | {"vocab_size": len(vocabulary), "max_position_embeddings": 9, "bos_token_id": 0, "eos_token_id": 2}
    config = getattr(transformers, f"{kind}Config")(text_config=text, vision_config=HUB_VIT)
    model = lively(lambda: getattr(transformers, f"{kind}Model")(config))
    nn.init.constant_(model.logit_scale, 3)
    nn.init.constant_(getattr(model, "logit_bias", torch.zeros(1)), -2)
    for part in (model, tokenizer, transformers.SiglipImageProcessor(size={"height": 32, "width": 32})):
        part.save_pretrained(folder)
    return model, tokenizer


@pytest.mark.parametrize("kind", ["CLIP", "Siglip"])
def test_a_zero_shot_classifier_gives_the_models_own_logits_and_is_evaluated(kind, tmp_path, data):
    whole, tokenizer = checkpoint(kind, tmp_path, sorted({"a", *" ".join(data.classes).split()}))
    classes, images = data.classes[::-1], toys.pictures(2)
    model = sr.load_model(f"transformers:{tmp_path}", classes=classes, template="a {}", device="cpu")
    ids = tokenizer([f"a {name}" for name in classes], padding="max_length", max_length=9, return_tensors="pt")
    torch.testing.assert_close(model(images), whole(ids.input_ids, images).logits_per_image, atol=1e-4, rtol=0)

    assert draft_of(model)
    assert sr.explain(model, images[0], method="gradcam", target=classes[1]).target == 1
    rows = sr.evaluate(model, data.test, 2, search="draft", grid=2)
    assert [classes[label] for label in rows.label] == [data.classes[r.label] for r in data.test.spread(2).records]
    assert rows.insertion.between(0, 1).all()
    for options, fault in [
        ({"classes": ["a"]}, "two or more"),
        ({"classes": ["a", "a"]}, "different names"),
        ({"classes": ["a", "a " * 9]}, "at most 9 tokens"),
        ({"classes": classes, "template": "a"}, "template needs"),
    ]:
        with pytest.raises(ValueError, match=fault):
            sr.load_model(tmp_path, **options)
