"""pytorch-grad-cam, set up as its documentation says for ViTs and ResNets."""

import pytorch_grad_cam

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
