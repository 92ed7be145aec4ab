"""Evaluates an expression graph in a CPU kernel, for one score. LLVM vectorises the loop that calls it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fa_numba.dsl.expressions import C_NAMES, F32, I32, I64, Lowering, StridedArray
from fa_numba.dsl.pointers import widened_elements
from fa_numba.tracing.derivatives import LoadSlopes
from fa_numba.tracing.graph import BOOL, Graph, Node, evaluate

# A function's `mod_args` by name: an array's dtype, or None for a number. A kernel has a tuple of them in this order,
# in which an array is a pointer, a shape and strides.
Elements = Mapping[str, str | None]
_FROM_LIBM = ("tanh", "expm1", "log1p", "erf", "fmod")  # LLVM has the others as intrinsics


class _CpuLowering(Lowering):
    def float_function(self, node: Node, *operands: Any) -> Any:
        if node.op in ("multiply", "divide"):
            return (self.builder.fmul if node.op == "multiply" else self.builder.fdiv)(*operands)
        name, real = C_NAMES.get(node.op, node.op), operands[0].type
        name = name + "f" * (real == F32) if name in _FROM_LIBM else f"llvm.{name}.{real.intrinsic_name}"
        return self._call(name, real, *operands)

    def saturated(self, value: Any, kind: ir.IntType) -> Any:
        return self._call(f"llvm.fptosi.sat.{kind}.{value.type.intrinsic_name}", kind, value)

    def widened_half(self, bits: Any) -> Any:
        vector = widened_elements(self.builder, self.builder.bitcast(bits, ir.VectorType(bits.type, 1)), "float16")
        return self.builder.extract_element(vector, I32(0))

    def read(self, pointer: Any) -> Any:
        value = self.builder.load(pointer, align=1)
        value.set_metadata("invariant.load", self.builder.module.add_metadata([]))  # the scores cannot alias it
        return value

    def _call(self, name: str, result: Any, *operands: Any) -> Any:
        signature = ir.FunctionType(result, [operand.type for operand in operands])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), operands)


def evaluator(graph: Graph, elements: Elements) -> Any:
    """A kernel function of (mod_args, score, (b, h, p, j)) that returns the graph's output."""

    @intrinsic
    def function(_: Any, mod_args: Any, score: Any, inputs: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
            return _evaluated(builder, graph, elements, *values)[1][0]

        return (types.boolean if graph.nodes[graph.outputs[0]].kind == BOOL else score)(mod_args, score, inputs), emit

    return function


def gradient_adder(slopes: LoadSlopes, elements: Elements, wanted: Sequence[str]) -> Any:
    """A kernel function of (mod_args, score, (b, h, p, j), dlogit, sums, copy) that adds one score's terms.

    `sums` has a float64 array for each of `wanted`. `copy` indexes its two extra, leading axes.
    """

    @intrinsic
    def function(_: Any, mod_args: Any, score: Any, inputs: Any, dlogit: Any, sums: Any, copy: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
            lowering, outputs = _evaluated(builder, slopes.graph, elements, *values[:3])
            arrays = dict(zip(wanted, cgutils.unpack_tuple(builder, values[4]), strict=True))
            for name, (slope, *indices) in zip(slopes.names, slopes.by_read(outputs), strict=True):
                indices = [*cgutils.unpack_tuple(builder, values[5]), *indices]
                address = lowering.address_of(_array(builder, "float64", arrays[name]), indices)
                pointer = builder.inttoptr(address, ir.DoubleType().as_pointer())
                term = builder.fpext(builder.fmul(values[3], slope), ir.DoubleType())
                builder.store(builder.fadd(builder.load(pointer), term), pointer)

        return types.void(mod_args, score, inputs, score, sums, copy), emit

    return function


def _evaluated(builder: Any, graph: Graph, elements: Elements, mod_args: Any, score: Any, inputs: Any) -> Any:
    pairs = zip(elements.items(), cgutils.unpack_tuple(builder, mod_args, len(elements)), strict=True)
    arguments = {
        name: value if element is None else _array(builder, element, value) for (name, element), value in pairs
    }
    lowering = _CpuLowering(builder, "float32" if score.type == ir.FloatType() else "float64", arguments)
    named = dict(zip("bhpj", cgutils.unpack_tuple(builder, inputs), strict=True), score=score)
    return lowering, evaluate(graph, lowering, named)


def _array(builder: Any, element: str, value: Any) -> StridedArray:
    pointer, *others = cgutils.unpack_tuple(builder, value)
    return StridedArray(
        element, builder.ptrtoint(pointer, I64), *(cgutils.unpack_tuple(builder, one) for one in others)
    )
