"""Running any classifier: device, precision and chunk size, leaving the module as it was."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from subreg_lib.checks import check_choice, check_range
from subreg_lib.models import vit
from subreg_lib.models.families import no_checkpointing
from subreg_lib.models.heads import head_width
from subreg_lib.models.kernels import fast_linear
from subreg_lib.models.outputs import Ending, is_multi_label, scores_in
from subreg_lib.shapes import Images, Labels, Logits

# Tokens in a forward pass: on a CPU the activations should stay in cache, while a GPU wants to be filled.
CPU_TOKENS, GPU_TOKENS = 1600, 50_000
SAVED_A_BLOCK = 20  # about how many vectors of the model's width a block keeps for each token's backward pass

# glibc hands a pass's activations back to the system, and faulting them in again costs a third of the next pass.
# Once it has seen a block this large freed, it keeps up to twice as much (mallopt(3), M_MMAP_THRESHOLD).
torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


def gpu_tokens(free_bytes: int, bytes_a_token: int) -> int:
    """A pass with a graph takes a quarter of these tokens, and so at most a third of the free memory."""
    return min(GPU_TOKENS, 4 * free_bytes // (3 * bytes_a_token))


def placement(model: nn.Module) -> tuple[torch.device, torch.dtype]:
    floats = (tensor for tensor in chain(model.parameters(), model.buffers()) if tensor.is_floating_point())
    first = next(floats, torch.zeros(()))
    return first.device, first.dtype


def native_bfloat16(device: torch.device) -> bool:
    """Emulated bfloat16 is slower than float32, so "auto" only takes the real thing."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def resolve_precision(model: nn.Module, precision: str) -> str:
    """The name of the dtype to compute in. "auto" leaves a model that is not float32 as its owner made it."""
    check_choice("precision", precision, ("auto", "float32", "bfloat16"))
    if precision != "auto":
        return precision
    device, dtype = placement(model)
    return "bfloat16" if dtype == torch.float32 and native_bfloat16(device) else str(dtype).removeprefix("torch.")


def unwrap(model: nn.Module) -> nn.Module:
    """The module inside DistributedDataParallel or torch.compile."""
    while isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel) or hasattr(model, "_orig_mod"):
        model = next(model.children())
    return model


def at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


class Classifier:
    """A module as a function from images to logits in float32 or better, by the shortest exact route."""

    def __init__(
        self, model: nn.Module, chunk: int | None = None, dtype: torch.dtype | None = None, autocast: bool = False
    ) -> None:
        check_range("chunk", chunk, 1)
        self.original, self._autocast = unwrap(model), autocast
        self.model: Any = self.original if dtype in (None, placement(model)[1]) else _cast_copy(self.original, dtype)
        self.device, self.dtype = placement(self.model)
        self.stock = vit.is_stock(self.model)  # decided now, before an explainer adds hooks of its own
        # Convolutions are faster with the channels last. A user's own code might `view` the result, and fail.
        known = type(self.model).__module__.startswith(("timm.", "torchvision.")) and not vit.is_altered(self.model)
        self._layout = torch.channels_last if known and not vit.is_vit(self.model) else torch.preserve_format
        self._chunk = chunk
        self._watch = True  # for a last softmax or sigmoid, until a pass has shown that there is none
        self._width = 0  # how many outputs the model has, once it has run

    def __call__(self, images: Images) -> Logits:
        images = images.to(self.device, self.dtype, memory_format=self._layout)
        if self.stock:
            return self.as_logits(vit.classify(self.model, vit.embed(self.model, images)))
        if not self._watch:
            return self.as_logits(scores_in(self.model(images), len(images)))
        with Ending() as ending:
            output = self.model(images)
        logits = ending.logits(self.model, scores_in(output, len(images)))
        self._watch = bool(ending.name)
        return self.as_logits(logits)

    def as_logits(self, output: Tensor) -> Logits:
        """A head's output as logits of two or more classes. One logit z becomes (-z/2, z/2): p(1) = sigmoid(z)."""
        if not self._width and head_width(self.model) == 0:
            raise ValueError("This model has no classification head. Give it one with sr.train, or add your own.")
        logits = at_least_float32(scores_in(output, len(output)))
        self._width = logits.shape[1]
        return torch.cat([-logits, logits], 1) / 2 if self.one_logit else logits

    @property
    def one_logit(self) -> bool:
        return self._width == 1

    @cached_property
    def multi_label(self) -> bool:
        return is_multi_label(self.model)

    def probabilities(self, logits: Logits) -> Tensor:
        return logits.sigmoid() if self.multi_label and not self.one_logit else logits.softmax(-1)

    def for_targets(self, logits: Logits, targets: Labels) -> Logits:
        """Logits whose softmax gives each target's probability."""
        if not self.multi_label or self.one_logit:
            return logits
        classes = torch.arange(logits.shape[-1], device=logits.device)
        # The other classes' exponentials sum to 1, and e^z / (e^z + 1) = sigmoid(z).
        return logits.where(classes == targets[..., None], -math.log(len(classes) - 1))

    def with_mirrors(self, images: Images) -> Tensor:
        """(2, image, class): the logits of the images, and of their mirrors."""
        return self(torch.cat([images, images.flip(-1)])).unflatten(0, (2, -1))

    def chunk(self, images: Images) -> int:
        """How many images of this size the model sees at once."""
        height, width = self.model.patch_embed.patch_size if vit.is_vit(self.model) else (16, 16)
        tokens = images.shape[-2] * images.shape[-1] // (height * width) + 1
        return self._chunk or min(max(1, self._tokens // tokens), 1024)

    @cached_property
    def _tokens(self) -> int:
        if self.device.type != "cuda":
            return CPU_TOKENS
        spare = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        # Any other model is taken to be as hungry as ViT-L.
        size = len(vit.blocks(self.model)) * self.model.embed_dim if vit.is_vit(self.model) else 24 * 1024
        return gpu_tokens(torch.cuda.mem_get_info(self.device)[0] + spare, SAVED_A_BLOCK * size * self.dtype.itemsize)

    def outputs(self, images: Images) -> int:
        """How many classes the logits have."""
        return max(2, self._width or head_width(self.model) or self(images[:1]).shape[1])

    def fixed_weights(self) -> AbstractContextManager[Any]:
        """A block whose passes may be faster, since they owe the weights no gradient."""
        if self._autocast:  # or each small batch of views would cast all the weights again
            return torch.autocast(self.device.type, torch.bfloat16, cache_enabled=True)
        return fast_linear(self.device, self.dtype)

    def predict(self, images: Images) -> Logits:
        with self.fixed_weights():
            logits = torch.cat([self(part) for part in images.split(self.chunk(images))])
        check_finite(logits)
        return logits


def check_finite(logits: Tensor) -> None:
    if not logits.isfinite().all():
        raise FloatingPointError("The model's logits are not finite: its weights or the image hold NaN or infinity.")


def gradient_at(x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor | None:
    """Of the function's sum. None for a black box: one that cuts the graph, or refuses a tensor that has one."""
    try:
        with torch.enable_grad():
            return torch.autograd.grad(function(x := x.detach().requires_grad_()).sum(), x)[0]
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return None


def _cast_copy(model: nn.Module, dtype: Any) -> nn.Module:
    # Seeding deepcopy's memo casts each weight once, and copies neither the original nor its gradient.
    memo: dict[int, Any] = {id(p): nn.Parameter(p.detach().to(dtype), p.requires_grad) for p in model.parameters()}
    return copy.deepcopy(model, memo).to(dtype)


@contextmanager
def inference(model: nn.Module, precision: str = "auto", chunk: int | None = None) -> Iterator[Classifier]:
    """The model in eval mode at this precision, without gradients, whatever the caller's modes are."""
    model = unwrap(model)
    device, own = placement(model)
    dtype = getattr(torch, resolve_precision(model, precision))
    # bfloat16 weights beat autocast, but only a model whose code we know is sure to accept them.
    autocast = (own, dtype) == (torch.float32, torch.bfloat16) and not vit.is_stock(model)
    modes = [(module, module.training) for module in model.modules()]
    torch.clear_autocast_cache()  # under a caller's own autocast, casts would outlive a change of the weights
    try:
        model.eval()
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            no_checkpointing(model),  # passes here keep at most a chunk's graph
            # The cache would also keep each picture that a gradient was taken by, so only `fixed_weights` uses it.
            torch.autocast(device.type, torch.bfloat16, enabled=autocast, cache_enabled=False),
        ):
            yield Classifier(model, chunk, None if autocast else dtype, autocast)
    finally:
        torch.clear_autocast_cache()
        for module, training in modes:
            module.training = training


@contextmanager
def own_random_state(seed: int | None = None, device: torch.device | None = None) -> Iterator[None]:
    """Give the block a random state of its own, seeded if asked, on the CPU and on `device`."""
    gpus = [device] if device is not None and device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
            for gpu in gpus:
                with torch.cuda.device(gpu):
                    torch.cuda.manual_seed(seed)
        yield
