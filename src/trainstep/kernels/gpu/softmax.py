"""A token's loss and the gradient of its logits, in two readings of them and one writing.

With an odd vocabulary, a row of logits starts anywhere. Its *body*, between two 128-bit boundaries,
moves at full width, and the few logits of its *rim* move one by one.
"""

import triton
import triton.language as tl
from torch import Tensor

from trainstep.kernels.gpu.launching import VECTOR_BYTES, launch, power_of_two
from trainstep.kernels.gpu.numbers import narrow

BLOCK, WARPS = 8192, 8


@triton.jit
def include(x: tl.tensor, mask: tl.tensor, top: tl.tensor, total: tl.tensor) -> tuple:
    """The largest logit so far, and the sum of exp(logit − largest), rescaled if that has risen."""
    x = tl.where(mask, x, -float("inf"))
    new_top = tl.maximum(top, tl.max(x))
    shift = tl.where(new_top == -float("inf"), 0.0, new_top)  # a block may be all masked
    return new_top, total * tl.exp(top - shift) + tl.sum(tl.exp(x - shift))


@triton.jit
def logit_gradient(x: tl.tensor, is_target: tl.tensor, numbers: tl.tuple) -> tl.tensor:
    top, inverse_total, uniform, on_target, scale = numbers
    return scale * (tl.exp(x - top) * inverse_total - tl.where(is_target, on_target, uniform))


@triton.jit
def score_tokens(
    logits: tl.tensor, targets: tl.tensor, upstream: tl.tensor, losses: tl.tensor,
    smoothing: tl.float64, SMOOTHED: tl.constexpr, DIFFERENTIATE: tl.constexpr,
    WORDS: tl.constexpr, STRIDE: tl.constexpr, BLOCK: tl.constexpr, VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    real: tl.constexpr = losses.dtype.element_ty
    stored: tl.constexpr = logits.dtype.element_ty
    token = tl.program_id(0).to(tl.int64)
    row, target = logits + token * STRIDE, tl.load(targets + token).to(tl.int32)
    boundary = (token * STRIDE + VECTOR - 1) // VECTOR * VECTOR
    body, skipped = logits + boundary, (boundary - token * STRIDE).to(tl.int32)
    size = tl.maximum(WORDS - skipped, 0) // VECTOR * VECTOR
    rim_word = tl.arange(0, 2 * VECTOR)
    rim_word = tl.where(rim_word < skipped, rim_word, rim_word + size)
    on_rim = rim_word < WORDS
    rim = tl.load(row + rim_word, on_rim, other=0.0).to(real)
    chosen = tl.load(row + target, (target >= 0) & (target < WORDS), other=0.0).to(real)

    top, total = include(rim, on_rim, tl.full((), -float("inf"), real), tl.zeros((), real))
    mean = tl.sum(rim) / WORDS
    for start in range(0, WORDS, BLOCK):
        at = start + tl.arange(0, BLOCK)
        x = tl.load(body + at, at < size, other=0.0).to(real)
        if SMOOTHED:
            mean += tl.sum(x) / WORDS
        top, total = include(x, at < size, top, total)
    spread, loss = tl.full((), smoothing, real), (top - chosen) + tl.log(total)
    if SMOOTHED:
        loss = (1 - spread) * loss + spread * ((top - mean) + tl.log(total))
    tl.store(losses + token, loss)

    if DIFFERENTIATE:
        uniform = spread / WORDS
        numbers = top, 1 / total, uniform, uniform + (1 - spread), tl.load(upstream + token)
        tl.debug_barrier()  # every thread has read the target's logit, which will be overwritten
        grad = logit_gradient(rim, rim_word == target, numbers)
        tl.store(row + rim_word, narrow(grad, stored), on_rim)
        for start in range(0, WORDS, BLOCK):
            at = start + tl.arange(0, BLOCK)
            x = tl.load(body + at, at < size, other=0.0).to(real)
            grads = logit_gradient(x, at == target - skipped, numbers)
            tl.store(body + at, narrow(grads, stored), at < size)


def score_chunk_(
    logits: Tensor, target: Tensor, upstream: Tensor, smoothing: float, differentiate: bool
) -> tuple[Tensor, Tensor]:
    """Each row's loss and, if asked, the gradient of upstream·loss in place of the logits."""
    tokens, words = logits.shape
    if target.shape != (tokens,) or upstream.shape != (tokens,):
        raise IndexError(f"expected a target and an upstream gradient for each of {tokens} tokens")
    if logits.stride(1) != 1 or logits.stride(0) < words:  # rows may have gaps between them
        logits = logits.contiguous()
    target, upstream = target.contiguous(), upstream.contiguous()
    losses, block = upstream.new_empty(tokens), min(power_of_two(words), BLOCK)
    launch(
        score_tokens, tokens, logits.device, logits, target, upstream, losses,
        smoothing=float(smoothing), SMOOTHED=smoothing > 0, DIFFERENTIATE=differentiate,
        WORDS=words, STRIDE=logits.stride(0), BLOCK=block,
        VECTOR=VECTOR_BYTES // logits.element_size(),
        num_warps=max(WARPS * block // BLOCK, 1),
    )  # fmt: skip
    return losses, logits
