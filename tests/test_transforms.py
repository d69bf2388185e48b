import pytest
import torch
from torchvision.transforms import v2

import subreg_lib as sr
from subreg_lib.transforms import PAPER_B, TRANSFORMS, as_transforms

RAMP = torch.arange(5.0).expand(1, 1, 5, 5)


def test_each_move_by_hand():
    assert TRANSFORMS["rotate"](torch.tensor([[[[1.0, 2], [3, 4]]]])).flatten().tolist() == [2, 4, 1, 3]
    assert TRANSFORMS["flip"](RAMP)[0, 0, 0].tolist() == [4, 3, 2, 1, 0]
    assert PAPER_B[2](RAMP)[0, 0, 0].tolist() == pytest.approx([0.4, 1.2, 2, 2.8, 3.6])
    right = sr.Transform.affine("right", shift=(0.2, 0))
    assert right(RAMP)[0, 0, 0].tolist() == pytest.approx([0, 0, 1, 2, 3], abs=1e-5)  # the edge repeats


def test_a_tilt_of_a_wide_picture_is_torchvisions():
    x = torch.rand(1, 3, 24, 40, generator=torch.Generator().manual_seed(0))
    expected = v2.functional.rotate(x, 12, v2.InterpolationMode.BILINEAR)
    torch.testing.assert_close(TRANSFORMS["tilt"](x)[..., 6:18, 6:34], expected[..., 6:18, 6:34], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "transform", [*TRANSFORMS.values(), *as_transforms([lambda x: x.roll(5, -2)])], ids=lambda t: t.name
)
def test_image_labels_boxes_and_heat_move_together(transform):
    image = torch.zeros(1, 3, 64, 64)
    image[..., 20:36, 12:40] = 1
    shown = transform(image)[:, 0] > 0.5
    assert (transform.labels(image[:, 0].long()).bool() != shown).sum() <= 8
    assert torch.equal(transform.heat(image[:, 0]) > 0.5, shown)
    y, x = shown[0].nonzero().T.tolist()
    (box,) = transform.boxes(torch.tensor([[12.0, 20, 40, 36]]), (64, 64))
    assert box.tolist() == pytest.approx([min(x), min(y), max(x) + 1, max(y) + 1], abs=1)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_moving_back_restores_what_stayed_in_the_frame(name):
    ramp = (torch.arange(40.0)[:, None] + 2 * torch.arange(40.0)).expand(1, 1, 40, 40)
    restored = TRANSFORMS[name].back(TRANSFORMS[name](ramp))
    torch.testing.assert_close(restored[..., 8:32, 8:32], ramp[..., 8:32, 8:32], atol=1e-3, rtol=0)


def test_a_change_of_colour_moves_nothing_and_a_box_can_leave_the_frame():
    darker = sr.Transform("darker", recolour=lambda x: x.sub_(1))
    assert torch.equal(darker(RAMP), RAMP - 1)
    assert torch.equal(darker.back.heat(darker.heat(RAMP[0])), RAMP[0])
    assert not len(TRANSFORMS["zoom"].boxes(torch.tensor([[0.0, 0, 2, 2]]), (64, 64)))


@pytest.mark.parametrize("function", [lambda x: x / 2, lambda x: x + 0.1, v2.RandomRotation(90), v2.CenterCrop(4)])
def test_a_function_that_is_no_fixed_move_is_refused(function):
    with pytest.raises(ValueError, match="must move pixels within the frame"):
        as_transforms([function])[0].labels(torch.zeros(1, 8, 8, dtype=torch.long))


def test_bad_lists_are_refused():
    with pytest.raises(ValueError, match="Unknown transform 'flop'"):
        as_transforms(["flop"])
    with pytest.raises(ValueError, match="different names"):
        as_transforms(["zoom", PAPER_B[2]])
    with pytest.raises(ValueError, match="Give it undo="):
        _ = sr.Transform("own", torch.flip).back
