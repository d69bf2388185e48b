"""On a user's data, a transform that changes the labels is never trained on unasked."""

import numpy as np
import pytest
import torch
from PIL import Image

import subreg_lib as sr

CONFIG = sr.Config(epochs=20, lr=3e-3, batch_size=16, precision="float32")
RED, GREEN = (255, 0, 0), (0, 255, 0)
# Each class's patches, as (left, top, right, bottom) and a colour.
LEFT, RIGHT = ([((x, 0, x + 4, 32), RED) for x in range(first, 32, 8)] for first in (0, 4))
SETS = {
    "sides": {"left": LEFT, "right": RIGHT},
    "one pair": {"b": LEFT, "d": RIGHT, "o": [((0, 0, 32, 32), GREEN)]},
    "colours": {"red": [((0, 0, 32, 32), RED)], "green": [((0, 0, 32, 32), GREEN)]},
    "edge": {"marked": [((0, 0, 32, 8), RED)], "plain": []},
}


def drawn(folder, kind):
    rng = np.random.default_rng(0)
    for name, patches in SETS[kind].items():
        (folder / name).mkdir(parents=True)
        for n in range(16):
            picture = Image.new("RGB", (32, 32))
            for box, colour in patches:
                picture.paste(colour, box)
            Image.blend(picture, Image.fromarray(rng.integers(0, 255, (32, 32, 3), np.uint8)), 0.1).save(
                folder / name / f"{n}.png"
            )
    return sr.load_dataset(folder)


def small_vit():
    torch.manual_seed(0)
    model = sr.load_model("vit_tiny_patch16_224", pretrained=False, img_size=32, patch_size=8, embed_dim=24, depth=1)
    model.pos_embed.data.normal_()
    sr.set_preprocessing(model, 32, (0.5,) * 3, (0.5,) * 3)
    return model


def trained_on(model):
    config = sr.read_run(model).config
    return config.flip, config.min_crop


@pytest.mark.parametrize("kind", ["sides", "one pair"])
def test_classes_that_a_mirror_swaps_are_learnt_and_no_repair_wrecks_them(tmp_path, kind):
    data = drawn(tmp_path, kind)
    model = sr.train(small_vit(), data, "baseline", CONFIG)
    assert sr.evaluate(model, data.test, metrics=()).correct.all()
    assert not trained_on(sr.train(model, data, "gc", CONFIG.replace(epochs=1)))[0]
    for method in ("mirror", "masked", "subr", "cgc", sr.MirrorConsistencyLoss(start=model)):
        with pytest.raises(ValueError, match=r"a mirror changes what the model takes for ('left', 'right'|'b', 'd')\."):
            sr.train(model, data, method, CONFIG)
    with pytest.raises(ValueError, match="a mirror changes"):  # also when the starting model cannot show it
        sr.train(small_vit(), data, "mirror", CONFIG)
    assert trained_on(sr.train(model, data, "mirror", CONFIG.replace(epochs=1, flip=True)))[0]


@pytest.mark.parametrize(("kind", "expected"), [("colours", (True, 0.5)), ("edge", (True, 1.0))])
def test_a_transform_is_used_once_a_model_has_shown_that_it_keeps_the_labels(tmp_path, kind, expected):
    data = drawn(tmp_path, kind)
    model = sr.train(small_vit(), data, "baseline", CONFIG)
    assert trained_on(model) == (False, 1.0)
    assert trained_on(sr.train(model, data, "mirror", CONFIG.replace(epochs=1))) == expected


def test_a_method_that_shifts_and_zooms_stops_where_a_crop_loses_a_class(tmp_path):
    with pytest.raises(ValueError, match=r"a crop changes what the model takes for 'marked'.* min_crop=0\.5"):
        sr.train(small_vit(), drawn(tmp_path, "edge"), "consistency", CONFIG)


def test_built_in_data_is_flipped_unless_the_user_says_no(baseline, data, config):
    assert trained_on(baseline) == (True, 0.5)
    assert trained_on(sr.train(baseline, data, "baseline", config.replace(flip=False, min_crop=0.9))) == (False, 0.9)
    with pytest.raises(ValueError, match="which flip=False rules out"):
        sr.train(baseline, data, "mirror", config.replace(flip=False))
