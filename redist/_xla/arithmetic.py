"""Counts the floating-point operations of one device's products, convolutions and FFTs.

XLA's `cost_analysis()` counts a loop's body once. Here it counts for each trip, and a conditional
as its dearest branch.
"""

import math

from redist._xla.hlo_loops import calls
from redist._xla.hlo_parser import Computation, Instruction, parse


def flops(hlo_text: str) -> int:
    """For example, ``flops(jax.jit(f).lower(x).compile().as_text())``."""
    return _total(parse(hlo_text).entry)


def _total(computation: Computation) -> int:
    return sum(map(_flops, computation.instructions))


def _flops(op: Instruction) -> int:
    name = op.attribute("custom_call_target") or op.opcode
    if name == "dot" or name.startswith("__cublas"):
        contracted = op.numbers(r'lhs_contracting_dim(?:s=\{|ensions":\[)(.*?)[}\]]')
        return 2 * math.prod(op.dims) * math.prod(op.operands[0].dims[d] for d in contracted)
    if name == "convolution" or name.startswith("__cudnn$conv"):
        return _convolution(op, name)
    if name == "fft":
        # The customary 5 n log2(n), and half of that for n real numbers.
        length = math.prod(op.numbers(r"fft_length=\{(.*?)\}"))
        points = max(math.prod(op.dims), math.prod(op.operands[0].dims))
        is_real = "R" in str(op.attribute("fft_type"))
        return round((2.5 if is_real else 5) * points * math.log2(length))
    each = [runs * _total(callee) for callee, runs in calls(op)]
    return max(each) if op.opcode == "conditional" else sum(each)


def _convolution(op: Instruction, name: str) -> int:
    """cuDNN's gradients are labelled as their forward convolution, and do as much as it."""
    output, kernel = op, op.operands[1]
    if name.endswith("BackwardInput"):
        output = op.operands[0]
    elif name.endswith("BackwardFilter"):
        output, kernel = kernel, output
    features = kernel.dims[str(op.attribute("dim_labels")).partition("_")[2].index("o")]
    holes = math.prod(op.numbers(r"lhs_dilate=([\dx]+)"))
    return 2 * math.prod(output.dims) * math.prod(kernel.dims) // (features * holes)
