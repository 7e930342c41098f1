"""Three operations that Numba lacks, written as LLVM instructions."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

_FOUR = ir.VectorType(ir.DoubleType(), 4)


@intrinsic  # type: ignore[untyped-decorator]
def floats_at(typing: Any, address: Any) -> Any:
    """An integer as a pointer to float64."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return types.CPointer(types.float64)(address), generate


@intrinsic  # type: ignore[untyped-decorator]
def shifted(typing: Any, value: Any, shift: Any) -> Any:
    """`value - shift`, which the optimiser may not merge into a sum: the digits saved would be lost again."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        # An instruction with no flags would be given the kernel's, which allow reordering.
        return builder.fsub(*arguments, flags=["nsz"])

    return types.float64(types.float64, types.float64), generate


def _pack(builder: Any, numbers: Any) -> Any:
    packed = ir.Constant(_FOUR, ir.Undefined)
    for lane, number in enumerate(numbers):
        packed = builder.insert_element(packed, number, ir.IntType(32)(lane))
    return packed


@intrinsic  # type: ignore[untyped-decorator]
def add_four(typing: Any, array: Any, start: Any, scale: Any, four: Any) -> Any:
    """`array.flat[start:start + 4] += scale * four` as one vector operation.

    Numba vectorises loops only, and a scatter is limited by its number of stores.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), _FOUR.as_pointer())
        numbers = _pack(builder, [builder.extract_value(arguments[3], lane) for lane in range(4)])
        product = builder.fmul(_pack(builder, [arguments[2]] * 4), numbers, flags=["contract"])
        builder.store(builder.fadd(builder.load(address, align=8), product, flags=["contract"]), address, align=8)

    return types.void(array, types.int64, types.float64, types.UniTuple(types.float64, 4)), generate
