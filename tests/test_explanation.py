"""What a user does with an Explanation."""

import numpy as np
import pytest
from PIL import Image

import subreg_lib as sr
from tests import toys


@pytest.fixture
def photograph(tmp_path):
    Image.new("RGB", (120, 40), "white").save(tmp_path / "wide.png")
    return tmp_path / "wide.png"


def test_a_class_name_is_a_target():
    model, images = toys.vit(classes=["ant", "Bee", "cat", "dog", "eel"]), toys.pictures(2)
    assert [e.target for e in sr.explain(model, images, target="bee", method="gradcam")] == [1, 1]
    assert [e.label for e in sr.explain(model, images, target=["eel", 2], method="gradcam")] == ["eel", "cat"]
    with pytest.raises(ValueError, match="Unknown class 'cow'"):
        sr.explain(model, images, target="cow")
    with pytest.raises(ValueError, match="have no names"):
        sr.explain(toys.vit(), images, target="ant")


def test_imagenets_classes_go_by_name_or_synset_and_a_shared_name_is_refused():
    model, image = toys.vit(num_classes=1000), toys.pictures(1)[0]
    assert [sr.explain(model, image, target=name, method="center").target for name in ("tabby", "n02123045")] == [
        281
    ] * 2
    with pytest.raises(ValueError, match=r"\[638, 639\] are all called 'maillot'"):
        sr.explain(model, image, target="maillot")


def test_the_map_lies_on_the_part_of_the_photograph_that_the_model_saw(photograph):
    def top_left(model, images, targets):
        return np.pad(np.ones((1, 16, 16)), ((0, 0), (0, 16), (0, 16)))

    sr.set_preprocessing(model := toys.vit(), 32, (0.5,) * 3, (0.5,) * 3)
    for source in (photograph, Image.open(photograph).copy(), np.full((40, 120, 3), 255, np.uint8)):
        e = sr.explain(model, source, method=top_left)
        shown = np.asarray(e.on_original())
        assert shown.shape == (40, 120, 3)
        assert (shown[:19, 40:59] == e.overlay()[0, 0]).all()
        assert (shown[21:, 40:80] == e.overlay()[-1, -1]).all()
        assert (shown[:, :40] == 255).all()


@pytest.mark.parametrize("method", ["smdl", "gradcam"])
def test_save_writes_a_figure_or_the_numbers_and_never_the_photograph(photograph, method):
    e = sr.explain(toys.vit(), photograph, method=method, grid=2)
    for name in ("e.png", "e.JPG", "e.npz"):
        e.save(photograph.with_name(name))
    with Image.open(photograph.with_name("e.JPG")) as figure:
        assert figure.format == "JPEG"
    loaded = sr.Explanation.load(photograph.with_name("e.npz"))
    assert np.array_equal(loaded.overlay(), e.overlay())
    assert (repr(loaded), loaded.insertion, loaded.search) == (repr(e), e.insertion, e.search)
    with pytest.raises(FileExistsError, match="photograph that was explained"):
        e.save(photograph)
    with pytest.raises(ValueError, match=r"Unknown file type '\.txt'"):
        e.save(photograph.with_name("e.txt"))
