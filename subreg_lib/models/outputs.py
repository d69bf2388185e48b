"""From what a model returns to logits, and whether its labels are independent."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from subreg_lib.models import huggingface

_WEIGHTED = {"linear", "conv1d", "conv2d", "matmul", "addmm", "einsum"}
_SIGMOIDS = {"sigmoid", "expit", "log_sigmoid"}
_SQUASHES = {"softmax", "log_softmax", *_SIGMOIDS}
_BY_HAND = {"exp", "logsumexp"}  # what a softmax or sigmoid is written with


def set_multi_label(model: Any, multi_label: bool = True) -> None:
    """Say that a model's labels are independent, so that a label's probability is the sigmoid of its logit."""
    if huggingface.is_transformers(model):
        model.config.problem_type = f"{'multi' if multi_label else 'single'}_label_classification"
    else:
        model.subreg_multi_label = multi_label


def is_multi_label(model: nn.Module) -> bool:
    """What the outermost module that says so says."""
    for module in model.modules():
        if "subreg_multi_label" in vars(module):
            return bool(module.subreg_multi_label)
        if kind := getattr(vars(module).get("config"), "problem_type", None):
            return kind == "multi_label_classification"
    return False


def scores_in(output: Any, count: int) -> Tensor:
    """The (batch, outputs) tensor in what a model returned for `count` images."""
    scores = output.get("logits", output) if isinstance(output, Mapping) else getattr(output, "logits", output)
    if isinstance(scores, Tensor) and scores.ndim < 2 and count in (1, scores.numel()):
        scores = scores.reshape(count, -1)  # the model squeezed it
    if not isinstance(scores, Tensor) or scores.ndim != 2 or len(scores) != count:
        found = tuple(scores.shape) if isinstance(scores, Tensor) else f"a {type(scores).__name__}"
        raise ValueError(f"The model must return (batch, classes) logits, not {found}.")
    return scores


class Ending(TorchFunctionMode):
    """Watches a pass for a softmax or sigmoid, module or function, after the last layer with weights.

    The logits are then taken from before it. A logarithm could not bring them back: sigmoid(20) rounds to 1.
    """

    name = ""
    before: Tensor
    after: Tensor

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name = getattr(func, "__name__", "").partition(".")[0].removeprefix("special_").strip("_")
        if name in _WEIGHTED:
            self.name = ""
        elif not self.name and (name in _SQUASHES or name in _BY_HAND):
            self.name, self.before, self.after = name, args[0] if args else kwargs["input"], result
        return result

    def logits(self, model: nn.Module, scores: Tensor) -> Tensor:
        """The logits behind the scores of the pass that was watched."""
        if self.name in _SQUASHES and self.before is not self.after:
            if scores.flatten().equal(self.before.flatten().to(scores)):
                return scores
            if scores.flatten().equal(self.after.flatten().to(scores)):
                if self.name in _SIGMOIDS and scores.shape[1] > 1 and not is_multi_label(model):
                    raise ValueError("This model ends in a sigmoid for each label. Call sr.set_multi_label(model).")
                return self.before.reshape_as(scores)
        # The sum also gives away a softmax that was computed out of sight, as by another runtime.
        if self.name or (scores.shape[1] > 1 and (scores > 0).all() and ((scores.sum(1) - 1).abs() < 1e-5).all()):
            logarithms = scores.shape[1] > 1 and (scores.logsumexp(1).abs() < 0.01).all()
            if logarithms or ((scores >= 0) & (scores <= 1)).all():
                raise ValueError("This model returns probabilities whose logits cannot be recovered. Return logits.")
        return scores
