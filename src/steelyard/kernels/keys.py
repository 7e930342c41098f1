"""Numbering 64-bit keys, which stand in for levels and clusters of any type."""

from typing import Any, cast

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Codes, Keys
from steelyard.kernels.compiling import kernel

ABSENT = np.uint32(2**32 - 1)

GOLDEN = np.uint64(0x9E3779B97F4A7C15)
"""2**64 over the golden ratio. Its multiples fall evenly, and lock on to no period."""
_MIXER = np.uint64(0xBF58476D1CE4E5B9)
INLINE_BYTES = 12
_FIRST_KEYS = 2000
_ZEROS = np.zeros(1 << 18, np.uint32)


def keys_of(values: pl.Series) -> Keys:
    """Stand-ins for values of one type; arbitrary for nulls. They may differ between runs: never save them.

    Numbers are their own keys. Text is hashed, so that any two of ten million ids share a key with a
    chance of three in a million.
    """
    if values.dtype in (pl.Int64, pl.Float64):
        whole = values.fill_null(0) if values.has_nulls() else values
        # Adding zero makes -0.0 and 0.0 one value.
        return (whole.to_numpy() + 0).view(np.uint64)
    if values.dtype != pl.String or values.is_empty():
        return values.hash().to_numpy()
    array = values.rechunk().to_arrow(compat_level=pl.CompatLevel.newest())
    views = np.frombuffer(array.buffers()[1], np.uint64, 2 * len(array), 16 * array.offset)
    keys = np.empty(len(array), np.uint64)
    if _hash_short_text(read_only(views), keys):
        return np.where(views.view(np.uint32)[::4] > INLINE_BYTES, values.hash().to_numpy(), keys)
    return keys


@kernel
def _hash_short_text(views: Keys, out: Keys) -> bool:
    """Arrow holds short text inside its 16-byte view. Returns whether any text was too long for that."""
    longest = np.uint64(0)
    for i in range(len(out)):
        head = views[2 * i]
        longest = max(longest, head & np.uint64(0xFFFFFFFF))
        # A bijection of the first half, so that texts differing in only one half never collide.
        head = (head ^ (head >> np.uint64(31))) * _MIXER
        head = (head ^ (head >> np.uint64(29))) * GOLDEN
        out[i] = head ^ (head >> np.uint64(32)) ^ views[2 * i + 1]
    return bool(longest > INLINE_BYTES)


def zero_codes(rows: int) -> Codes:
    """Shared, and so not to be altered."""
    return _ZEROS[:rows] if rows <= len(_ZEROS) else np.zeros(rows, np.uint32)


def read_only[Array: np.ndarray](array: Array) -> Array:
    """As Polars' arrays are, so that a kernel is compiled for one type only."""
    frozen = np.ascontiguousarray(array).view()
    frozen.flags.writeable = False
    return cast(Array, frozen)


@kernel
def _probe(keys: Keys, held: Keys, numbers: Codes, shift: np.uint64, added: int, out: Codes) -> int:
    """Open addressing. Unless `added` is negative, new keys are numbered from there on; returns the next number."""
    mask = np.uint64(len(held) - 1)
    for i in range(len(keys)):
        key = keys[i]
        place = ((key ^ (key >> np.uint64(32))) * GOLDEN) >> shift
        while held[place] != key and numbers[place] != ABSENT:
            place = (place + np.uint64(1)) & mask
        if added >= 0 and numbers[place] == ABSENT:
            held[place] = key
            numbers[place] = added
            added += 1
        out[i] = numbers[place]
    return added


class KeyIndex:
    """Numbers distinct keys in order of first appearance. `numbers` are those of the keys that it was made from."""

    def __init__(self, keys: Keys) -> None:
        self._count = 0
        self._allocate(len(keys))
        self.numbers = self._insert(keys)

    def __reduce__(self) -> tuple[Any, ...]:
        """The table is mostly empty, and quick to make again."""
        return KeyIndex, (self.keys,), {"numbers": self.numbers}

    def __len__(self) -> int:
        return self._count

    @property
    def keys(self) -> Keys:
        return self._keys[: self._count]

    def find(self, keys: Keys) -> Codes:
        """Each key's number, or ABSENT."""
        found = np.empty(len(keys), np.uint32)
        _probe(read_only(keys), self._held, self._numbers, self._shift, -1, found)
        return found

    def add(self, keys: Keys) -> Codes:
        """Each key's number, which is a new one if need be."""
        # The first rows often show every key, and then the table can stay small.
        if not self._count and len(keys) > _FIRST_KEYS:
            self.add(keys[:_FIRST_KEYS])
        numbers = self.find(keys)
        if numbers.max(initial=0) == ABSENT:
            new = np.flatnonzero(numbers == ABSENT)
            if self._count + len(new) > len(self._keys):
                known, self._count = self.keys, 0
                self._allocate(len(known) + len(new))
                self._insert(known)
            numbers[new] = self._insert(keys[new])
        return numbers

    def _allocate(self, room: int) -> None:
        # Small tables are kept very sparse, because a collision costs a mispredicted branch.
        needed = max(room, 1).bit_length()
        bits = needed + (5 if room < 2048 else 1)
        self._held = np.zeros(1 << bits, np.uint64)
        self._numbers = np.full(1 << bits, ABSENT)
        self._shift = np.uint64(64 - bits)
        # Zeros, since a checkpoint writes out the spare room too.
        self._keys = np.zeros(1 << needed, np.uint64)

    def _insert(self, keys: Keys) -> Codes:
        numbers = np.empty(len(keys), np.uint32)
        self._count = _probe(read_only(keys), self._held, self._numbers, self._shift, self._count, numbers)
        self._keys[numbers] = keys
        return numbers
