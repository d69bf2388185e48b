"""pytorch-grad-cam, set up as its documentation says for ViTs and ResNets."""

import pytorch_grad_cam
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget
from torch import nn

CAMS = {
    "gradcam": pytorch_grad_cam.GradCAM,
    "gradcam++": pytorch_grad_cam.GradCAMPlusPlus,
    "scorecam": pytorch_grad_cam.ScoreCAM,
}


def explainer(model, method):
    if not hasattr(model, "blocks"):
        return CAMS[method](model, [model.layer4[-1]])
    side = model.patch_embed.grid_size
    return CAMS[method](model, [model.blocks[-1].norm1], lambda x: x[:, 1:].unflatten(1, side).permute(0, 3, 1, 2))


class _Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images):
        output = self.model(images)
        return getattr(output, "logits", output)


def tokens(rows, columns, prefix=1):
    return lambda x: x[:, prefix:].unflatten(1, (rows, columns)).permute(0, 3, 1, 2)


def channels_last(x):
    return x.permute(0, 3, 1, 2)


def maps(model, images, targets, layer, reshape=None, method="gradcam"):
    """The maps at a layer and in a layout that the caller states. A target is an index, or pytorch-grad-cam's own."""
    targets = [ClassifierOutputTarget(target) if isinstance(target, int) else target for target in targets]
    with CAMS[method](_Logits(model), [model.get_submodule(layer)], reshape) as cam:
        return cam(images, targets)
