"""Some floats as one value, for loops that Numba would not vectorise: it keeps no short run of sums in registers."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

LANES = 8
_CACHE_LINE = 64


class _Vector(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, count: int) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(f"{count} of {dtype}")


@register_model(_Vector)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), kind.count))


def sized(width: int) -> tuple[int, ...]:
    """What tells `load_wide` a width, which is a multiple of eight. A kernel is compiled for each that it meets."""
    return (0,) * (width // LANES)


def _address(context: Any, builder: Any, signature: Any, arguments: Any, kind: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(data, [arguments[1]]), kind.as_pointer())


def _load(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    kind = context.get_value_type(signature.return_type)
    return builder.load(_address(context, builder, signature, arguments, kind), align=4)


@intrinsic  # type: ignore[untyped-decorator]
def load(typing: Any, array: Any, start: Any) -> Any:
    """`array.flat[start:start + 8]`."""
    return _Vector(array.dtype, LANES)(array, types.int64), _load


@intrinsic  # type: ignore[untyped-decorator]
def load_wide(typing: Any, array: Any, start: Any, size: Any) -> Any:
    return _Vector(array.dtype, LANES * len(size))(array, types.int64, size), _load


@intrinsic  # type: ignore[untyped-decorator]
def prefetch(typing: Any, array: Any, start: Any, size: Any) -> Any:
    """Begin to fetch what `load_wide` will want."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        first, number = _address(context, builder, signature, arguments, ir.IntType(8)), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [first.type, number, number, number])
        fetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for offset in range(0, len(size) * array.dtype.bitwidth, _CACHE_LINE):
            builder.call(fetch, [builder.gep(first, [number(offset)]), number(0), number(3), number(1)])

    return types.void(array, types.int64, size), generate


@intrinsic  # type: ignore[untyped-decorator]
def store(typing: Any, array: Any, start: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, signature, arguments, arguments[2].type), align=4)

    return types.void(array, types.int64, vector), generate


@intrinsic  # type: ignore[untyped-decorator]
def plus_times(typing: Any, vector: Any, scale: Any, other: Any) -> Any:
    """`vector + scale * other`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.insert_element(ir.Constant(arguments[0].type, ir.Undefined), arguments[1], ir.IntType(32)(0))
        scales = builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(ir.IntType(32), vector.count), None))
        return builder.fadd(arguments[0], builder.fmul(scales, arguments[2], flags=["contract"]), flags=["contract"])

    return vector(vector, vector.dtype, vector), generate


@intrinsic  # type: ignore[untyped-decorator]
def times(typing: Any, vector: Any, other: Any) -> Any:
    return vector(vector, vector), lambda context, builder, signature, arguments: builder.fmul(*arguments)


@intrinsic  # type: ignore[untyped-decorator]
def over(typing: Any, vector: Any, other: Any) -> Any:
    return vector(vector, vector), lambda context, builder, signature, arguments: builder.fdiv(*arguments)


@intrinsic  # type: ignore[untyped-decorator]
def dot(typing: Any, vector: Any, other: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def part(whole: Any, start: int, count: int) -> Any:
            lanes = ir.Constant(ir.VectorType(ir.IntType(32), count), list(range(start, start + count)))
            return builder.shuffle_vector(whole, whole, lanes)

        total = None
        for start in range(0, vector.count, LANES):
            product = builder.fmul(*(part(one, start, LANES) for one in arguments), flags=["contract"])
            total = product if total is None else builder.fadd(total, product, flags=["contract"])
        for half in (4, 2, 1):
            total = builder.fadd(part(total, 0, half), part(total, half, half), flags=["nsz"])
        return builder.extract_element(total, ir.IntType(32)(0))

    return vector.dtype(vector, vector), generate
