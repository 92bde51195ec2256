"""A Triton kernel for the backward pass of SwiGLU, which the GPU tests check."""

import triton
import triton.language as tl

BLOCK_SIZE = 256


@triton.jit
def swiglu_backward_kernel(
    gate_pointer,
    value_pointer,
    upstream_pointer,
    gate_grad_pointer,
    value_grad_pointer,
    element_count,
    gate_grad_scale,
    block_size: tl.constexpr,
):
    offsets = tl.program_id(0) * block_size + tl.arange(0, block_size)
    mask = offsets < element_count
    gate = tl.load(gate_pointer + offsets, mask).to(tl.float32)
    value = tl.load(value_pointer + offsets, mask).to(tl.float32)
    upstream = tl.load(upstream_pointer + offsets, mask).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    silu_derivative = sigmoid * (1 + gate * (1 - sigmoid))
    tl.store(
        gate_grad_pointer + offsets, gate_grad_scale * upstream * value * silu_derivative, mask
    )
    tl.store(value_grad_pointer + offsets, upstream * gate * sigmoid, mask)
