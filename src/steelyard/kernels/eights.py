"""Eight floats as one value, for loops that Numba would not vectorise: it keeps no short run of sums in registers."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

_VECTOR = ir.VectorType(ir.DoubleType(), 8)


class _Eight(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("eight")


_EIGHT = _Eight()


@register_model(_Eight)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _VECTOR)


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(data, [arguments[1]]), _VECTOR.as_pointer())


@intrinsic  # type: ignore[untyped-decorator]
def load(typing: Any, array: Any, start: Any) -> Any:
    """`array.flat[start:start + 8]`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments), align=8)

    return _EIGHT(array, types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def store(typing: Any, array: Any, start: Any, eight: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, signature, arguments), align=8)

    return types.void(array, types.int64, _EIGHT), generate


@intrinsic  # type: ignore[untyped-decorator]
def plus_times(typing: Any, eight: Any, scale: Any, other: Any) -> Any:
    """`eight + scale * other`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.insert_element(ir.Constant(_VECTOR, ir.Undefined), arguments[1], ir.IntType(32)(0))
        scales = builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(ir.IntType(32), 8), None))
        return builder.fadd(arguments[0], builder.fmul(scales, arguments[2], flags=["contract"]), flags=["contract"])

    return _EIGHT(_EIGHT, types.float64, _EIGHT), generate
