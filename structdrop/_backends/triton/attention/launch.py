"""Which attention kernels a call takes, and on what."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from triton import cdiv
from triton.runtime import driver

from ...attention import (
    AttentionKernels,
    Gradients,
    Inputs,
    Results,
    SalientDraw,
    as_bias,
    broadcast_strides,
    new_gradients,
    new_tokens,
    pieces,
)
from ...interface import Job
from ..launcher import Arguments, Launcher, bound_of, chance_arguments
from . import tuning
from .backward import key_gradient_kernel, query_gradient_kernel
from .causal import row_attend_kernel
from .forward import attend_kernel
from .seeds import attention_seed_kernel
from .tuning import ALIGNMENT

# The backend's `draw_mask`, less its seeds. Its launch takes `draw_seeds=`, a step that fills `mask_ptr`.
MaskMaker = Callable[[Job], Callable[..., None]]

_KERNELS = {
    "attend": attend_kernel,
    "seeds": attention_seed_kernel,
    "attend by rows": row_attend_kernel,
    "query gradient": query_gradient_kernel,
    "key gradient": key_gradient_kernel,
}

_WIDEST_HEAD = 128

# Within these, offsets within a tile fit in 31 bits, and the number of a plane's groups in 32.
_LONGEST = 2**17
_WIDEST_ROW = 2**21

# In the per-token form, a block must end within the tile next to its seed's.
_FURTHEST_REACH = 31

# How many gradients of scores are held at once, in whole planes, on their way to a learned bias.
_SCORE_GRADIENTS = 2**25


@lru_cache
def _capability(device: int) -> int:
    """Such as 90, or 0 for a GPU that is not NVIDIA's."""
    with torch.cuda.device(device) if driver.active.get_current_device() != device else nullcontext():
        target = driver.active.get_current_target()
    return target.arch if target.backend == "cuda" else 0


def kernels_for(inputs: Inputs, device: int | None, make_mask: MaskMaker) -> AttentionKernels | None:
    """None if they do not take these inputs, or in Triton's interpreter, where they are not tested."""
    query, value = inputs.query, inputs.value
    is_narrow = query.dtype in (torch.float16, torch.bfloat16)
    fits = max(query.shape[3], value.shape[3]) <= _WIDEST_HEAD and max(inputs.shape[2:]) <= _LONGEST
    if device is None or not (is_narrow and fits and _capability(device) >= 80):
        return None
    return _Kernels(device, make_mask)


class _Kernels(AttentionKernels):
    def __init__(self, device: int, make_mask: MaskMaker) -> None:
        self._device = device
        self._make_mask = make_mask

    def can_draw(self, inputs: Inputs, salient: SalientDraw) -> bool:
        _, across = salient.geometry.reaches
        return not salient.geometry.spec.causal or (max(across) <= _FURTHEST_REACH and inputs.factor > 0)

    def forward(self, inputs: Inputs, results: Results, salient: SalientDraw | None) -> None:
        call = _Launches(self._device, inputs, results)
        out = results.out
        if out.shape[3] != call.head:
            out = new_tokens(out, (*out.shape[:3], call.head))
        if salient is not None and results.by_rows:
            call.attend_by_rows(salient, out)
        else:
            if salient is not None:
                self._make_mask(salient.job)(salient.operands, draw_seeds=partial(call.draw_seeds, salient))
            call.launch("attend", out_ptr=out, masses_ptr=None)
        if out is not results.out:
            results.out.copy_(out[..., : results.out.shape[3]])

    def backward(self, inputs: Inputs, results: Results, d_out: Tensor, learns_mask: bool) -> Gradients:
        call = _Launches(self._device, inputs, results)
        call.add_input("d_out", call.widened(d_out))
        d_query, d_key, d_value, _ = new_gradients(call.inputs)
        samples, heads, queries, _ = inputs.shape
        terms = (samples, heads, results.log_sums.shape[2] + 1, queries + -queries % tuning.ROWS_ROUNDED_TO)
        call.tensors |= {
            "out_ptr": call.widened(results.out).transpose(1, 2).contiguous(),
            "terms_ptr": results.log_sums.new_empty(terms),
        }
        d_mask = None
        if learns_mask and inputs.attn_mask is not None:
            d_mask = call.query_and_bias_gradients(d_query, inputs.attn_mask.shape)
        else:
            call.launch("query gradient", d_query_ptr=d_query, d_scores_ptr=None)
        call.launch("key gradient", d_key_ptr=d_key, d_value_ptr=d_value)
        return Gradients(
            _narrowed(d_query, inputs.query),
            _narrowed(d_key, inputs.key),
            _narrowed(d_value, inputs.value),
            d_mask,
        )


class _Launches:
    """The arguments that a call's launches have in common."""

    def __init__(self, device: int, inputs: Inputs, results: Results) -> None:
        self.device = device
        _, heads, queries, keys = self.shape = inputs.shape
        self.head = cdiv(max(inputs.query.shape[3], inputs.value.shape[3]), ALIGNMENT) * ALIGNMENT
        query, key, value = map(self.widened, (inputs.query, inputs.key, inputs.value))
        # The default scale follows the query's own channels, and not the zeros added to them.
        self.inputs = inputs._replace(query=query, key=key, value=value, softmax_scale=inputs.factor)
        self.tensors: dict[str, Tensor | None] = {
            "real_ptr": inputs.real,
            "mask_ptr": results.mask,
            "scale_ptr": results.scale,
            "log_sums_ptr": results.log_sums,
        }
        mask_sample, mask_head, *_ = broadcast_strides(results.mask)
        scale_sample, scale_head, *_ = broadcast_strides(results.scale)
        self.numbers: dict[str, Any] = {
            "heads": heads,
            "group": inputs.group,
            "queries": queries,
            "keys": keys,
            "mask_sample": mask_sample,
            "mask_head": mask_head,
            "scale_sample": scale_sample,
            "scale_head": scale_head,
            "BY_ROWS": results.by_rows,
            "CAUSAL": inputs.causal,
        }
        for name, tensor in (("query", query), ("key", key), ("value", value), ("bias", _bias_of(inputs))):
            self.add_input(name, tensor)

    def widened(self, tokens: Tensor) -> Tensor:
        """With zeros up to the kernels' head, and with aligned rows."""
        if tokens.shape[3] < self.head:
            tokens = pad(tokens, (0, self.head - tokens.shape[3]))
        return tokens if _has_aligned_rows(tokens) else new_tokens(tokens, tokens.shape).copy_(tokens)

    def add_input(self, name: str, tensor: Tensor | None) -> None:
        self.tensors[f"{name}_ptr"] = tensor
        sample, head, row, _ = (0, 0, 0, 0) if tensor is None else broadcast_strides(tensor)
        for axis, stride in (("sample", sample), ("head", head), ("row", row)):
            self.numbers[f"{name}_{axis}"] = stride // ALIGNMENT

    def launch(self, kernel: tuning.KernelName, planes: range | None = None, **given: Any) -> None:
        samples, heads, _, _ = self.shape
        planes = planes or range(samples * heads)
        arguments = self.tensors | given
        # Each pointer's type is compiled in, and so is whether it is None.
        kinds = tuple(getattr(each, "dtype", None) for each in arguments.values())
        biased = arguments["bias_ptr"] is not None
        launcher = _launcher(
            kernel, self.device, len(planes), self.head, biased, kinds, *self.numbers.items()
        )
        launcher(arguments | {"softmax_scale": self.inputs.factor, "first_plane": planes.start})

    def draw_seeds(self, salient: SalientDraw, arguments: Arguments) -> None:
        """The rows' log-sum-exp and the planes' sums come first, from a forward with no values."""
        seeds = arguments["mask_ptr"].zero_()
        masses = seeds.new_zeros(self.shape[:2], dtype=torch.float32)
        self.launch("attend", value_ptr=None, mask_ptr=None, scale_ptr=None, out_ptr=None, masses_ptr=masses)
        spec = salient.geometry.spec
        self.numbers |= {"FRACTION": spec.fraction, "bound": bound_of(spec)}
        draw = {name: arguments[name] for name in ("counts_ptr", "chance_bits", "chance_ptr")}
        self.launch("seeds", seeds_ptr=seeds, masses_ptr=masses, draw_key_ptr=arguments["key_ptr"], **draw)

    def attend_by_rows(self, salient: SalientDraw, out: Tensor) -> None:
        geometry, operands = salient.geometry, salient.operands
        assert operands.key is not None
        spec, (_, across) = geometry.spec, geometry.reaches
        self.numbers |= {
            "FRACTION": spec.fraction,
            "RUN": geometry.run,
            "BEFORE": across.before,
            "AFTER": across.after,
            "bound": bound_of(spec) or torch.finfo(torch.float32).max,
            "rescales": int(spec.counts_drops),
        }
        chance = chance_arguments(operands.seed_rate, operands.key)
        self.launch("attend by rows", out_ptr=out, draw_key_ptr=operands.key, **chance)

    def query_and_bias_gradients(self, d_query: Tensor, bias_shape: tuple[int, ...]) -> Tensor:
        """Planes that share a bias are summed by torch, since atomic sums would differ from run to run."""
        _, heads, queries, keys = self.shape
        d_bias = d_query.new_zeros(bias_shape, dtype=torch.float32)
        for piece in pieces(self.shape, _SCORE_GRADIENTS, whole_planes=True):
            planes = piece.planes_of(d_query).shape[:2]
            # A causal kernel skips the tiles that are wholly hidden.
            allocate = d_bias.new_zeros if self.inputs.causal else d_bias.new_empty
            d_scores = allocate(*planes, queries, cdiv(keys, ALIGNMENT) * ALIGNMENT)
            first = piece.first_plane(heads)
            self.launch(
                "query gradient",
                range(first, first + math.prod(planes)),
                d_query_ptr=d_query,
                d_scores_ptr=d_scores,
            )
            d_part = piece.planes_of(d_bias)
            d_part.add_(d_scores[..., :keys].sum_to_size(d_part.shape))
            del d_scores  # before the next are made
        return d_bias


@lru_cache(maxsize=4096)
def _launcher(
    kernel: tuning.KernelName,
    device: int,
    planes: int,
    head: int,
    biased: bool,
    kinds: object,
    *numbers: tuple[str, Any],
) -> Launcher:
    fixed = dict(numbers)
    shape, tile = tuning.choose(kernel, _capability(device), head, biased)
    if kernel == "key gradient":
        parts = cdiv(fixed["keys"], shape.keys)
    elif kernel == "seeds":
        row_step = fixed["row_step"] = 8 // math.gcd(fixed["keys"], 8)
        parts = row_step * cdiv(fixed["queries"], row_step * shape.queries)
    else:
        parts = cdiv(fixed["queries"], shape.queries)
    divisors = {"by_parts": parts, "by_heads": fixed["heads"], "by_group": fixed["group"]}
    fixed |= {name: _reciprocal(each) for name, each in divisors.items()}
    options = (shape.warps, shape.stages, shape.registers)
    return Launcher(_KERNELS[kernel], device, planes * parts, *options, parts=parts, TILE=tile, **fixed)


def _reciprocal(divisor: int) -> int:
    """A factor in the low word and a shift in the high one, which divide any number below 2**31 exactly."""
    places = 31 + (divisor - 1).bit_length()
    return places << 32 | cdiv(2**places, divisor)


def _has_aligned_rows(tensor: Tensor) -> bool:
    sample, head, row, _ = broadcast_strides(tensor)
    is_aligned = (sample | head | row | tensor.shape[3]) % ALIGNMENT == 0 and tensor.data_ptr() % 16 == 0
    return is_aligned and tensor.stride(3) == 1 and row <= _WIDEST_ROW


def _bias_of(inputs: Inputs) -> Tensor | None:
    attn_mask = inputs.attn_mask
    if attn_mask is None or (attn_mask.is_floating_point() and _has_aligned_rows(attn_mask)):
        return attn_mask
    dtype = inputs.query.dtype if attn_mask.dtype == torch.bool else attn_mask.dtype
    return as_bias(attn_mask, inputs.shape[3], dtype, ALIGNMENT)


def _narrowed(gradient: Tensor, like: Tensor) -> Tensor:
    """Without the channels that `widened` added."""
    if gradient.shape[3] == like.shape[3]:
        return gradient
    return gradient[..., : like.shape[3]].transpose(1, 2).contiguous().transpose(1, 2)
