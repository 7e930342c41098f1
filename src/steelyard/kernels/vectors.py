"""Some floats as one value, for loops that Numba would not vectorise: it keeps no short run of sums in registers."""

from collections.abc import Iterable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

LANES = 8
_CACHE_LINE = 64
_FUSED = ("contract",)


class _Vector(types.Type):  # type: ignore[misc]
    """In parts of eight. LLVM would take a single vector apart unless its length were a power of two."""

    def __init__(self, dtype: Any, parts: int) -> None:
        self.dtype, self.parts = dtype, parts
        super().__init__(f"{parts} eights of {dtype}")


@register_model(_Vector)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        part = ir.VectorType(manager.lookup(kind.dtype).get_value_type(), LANES)
        super().__init__(manager, kind, ir.ArrayType(part, kind.parts))


def _parts(builder: Any, *vectors: Any) -> Iterator[tuple[Any, ...]]:
    return zip(*(cgutils.unpack_tuple(builder, vector) for vector in vectors), strict=True)


def _lanes(builder: Any, part: Any, lanes: Iterable[int]) -> Any:
    numbers = list(lanes)
    return builder.shuffle_vector(part, part, ir.Constant(ir.VectorType(ir.IntType(32), len(numbers)), numbers))


def sized(width: int) -> tuple[int, ...]:
    """What tells `load_wide` a width, which is a multiple of eight. A kernel is compiled for each that it meets."""
    return (0,) * (width // LANES)


def _address(context: Any, builder: Any, signature: Any, arguments: Any, kind: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(data, [arguments[1]]), kind.as_pointer())


def _load(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    kind = context.get_value_type(signature.return_type)
    first = _address(context, builder, signature, arguments, kind.element)
    parts = [builder.load(builder.gep(first, [ir.IntType(32)(at)]), align=4) for at in range(kind.count)]
    return cgutils.pack_array(builder, parts)


@intrinsic  # type: ignore[untyped-decorator]
def load(typing: Any, array: Any, start: Any) -> Any:
    """`array.flat[start:start + 8]`."""
    return _Vector(array.dtype, 1)(array, types.int64), _load


@intrinsic  # type: ignore[untyped-decorator]
def load_wide(typing: Any, array: Any, start: Any, size: Any) -> Any:
    return _Vector(array.dtype, len(size))(array, types.int64, size), _load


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
        first = _address(context, builder, signature, arguments, arguments[2].type.element)
        for at, (part,) in enumerate(_parts(builder, arguments[2])):
            builder.store(part, builder.gep(first, [ir.IntType(32)(at)]), align=4)

    return types.void(array, types.int64, vector), generate


@intrinsic  # type: ignore[untyped-decorator]
def plus_times(typing: Any, vector: Any, scale: Any, other: Any) -> Any:
    """`vector + scale * other`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        blank = ir.Constant(arguments[0].type.element, ir.Undefined)
        scales = _lanes(builder, builder.insert_element(blank, arguments[1], ir.IntType(32)(0)), [0] * LANES)
        parts = _parts(builder, arguments[0], arguments[2])
        sums = [builder.fadd(own, builder.fmul(scales, more, flags=_FUSED), flags=_FUSED) for own, more in parts]
        return cgutils.pack_array(builder, sums)

    return vector(vector, vector.dtype, vector), generate


def _by_lane(operation: str, context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return cgutils.pack_array(builder, [getattr(builder, operation)(*pair) for pair in _parts(builder, *arguments)])


@intrinsic  # type: ignore[untyped-decorator]
def times(typing: Any, vector: Any, other: Any) -> Any:
    return vector(vector, vector), lambda *given: _by_lane("fmul", *given)


@intrinsic  # type: ignore[untyped-decorator]
def over(typing: Any, vector: Any, other: Any) -> Any:
    return vector(vector, vector), lambda *given: _by_lane("fdiv", *given)


@intrinsic  # type: ignore[untyped-decorator]
def dot(typing: Any, vector: Any, other: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        total, *rest = (builder.fmul(*pair, flags=_FUSED) for pair in _parts(builder, *arguments))
        for product in rest:
            total = builder.fadd(total, product, flags=_FUSED)
        for half in (4, 2, 1):
            halves = (_lanes(builder, total, range(start, start + half)) for start in (0, half))
            total = builder.fadd(*halves, flags=_FUSED)
        return builder.extract_element(total, ir.IntType(32)(0))

    return vector.dtype(vector, vector), generate
