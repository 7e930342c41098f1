"""Numbering 64-bit keys, which stand in for levels and clusters of any type."""

import numpy as np
import polars as pl

from steelyard.contracts.arrays import Codes, Keys
from steelyard.kernels.compiling import kernel

ABSENT = np.uint32(2**32 - 1)

GOLDEN = np.uint64(0x9E3779B97F4A7C15)
"""2**64 over the golden ratio. Its multiples fall evenly, and lock on to no period."""
_MIXER = np.uint64(0xBF58476D1CE4E5B9)
_INLINE_BYTES = 12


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
    if _hash_short_text(_read_only(views), keys):
        return np.where(views.view(np.uint32)[::4] > _INLINE_BYTES, values.hash().to_numpy(), keys)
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
    return bool(longest > _INLINE_BYTES)


def _read_only(keys: Keys) -> Keys:
    """As Polars' arrays are, so that a kernel is compiled for one type only."""
    frozen = np.ascontiguousarray(keys).view()
    frozen.flags.writeable = False
    return frozen


@kernel
def _probe(keys: Keys, held: Keys, numbers: Codes, shift: np.uint64, insert: bool, out: Codes) -> int:
    """Open addressing. Inserted keys are numbered in order of appearance; returns how many were new."""
    mask = np.uint64(len(held) - 1)
    added = 0
    for i in range(len(keys)):
        key = keys[i]
        place = ((key ^ (key >> np.uint64(32))) * GOLDEN) >> shift
        while held[place] != key and numbers[place] != ABSENT:
            place = (place + np.uint64(1)) & mask
        if insert and numbers[place] == ABSENT:
            held[place] = key
            numbers[place] = added
            added += 1
        out[i] = numbers[place]
    return added


class KeyIndex:
    """Numbers the distinct keys given, in order of first appearance."""

    def __init__(self, keys: Keys) -> None:
        # Small tables are kept very sparse, because a collision costs a mispredicted branch.
        bits = max(len(keys), 1).bit_length() + (5 if len(keys) < 2048 else 1)
        self._held = np.zeros(1 << bits, np.uint64)
        self._numbers = np.full(1 << bits, ABSENT)
        self._shift = np.uint64(64 - bits)
        self.numbers = np.empty(len(keys), np.uint32)
        self.keys = np.empty(self._run(keys, True, self.numbers), np.uint64)
        self.keys[self.numbers] = keys

    def __len__(self) -> int:
        return len(self.keys)

    def find(self, keys: Keys) -> Codes:
        """Each key's number, or ABSENT."""
        found = np.empty(len(keys), np.uint32)
        self._run(keys, False, found)
        return found

    def _run(self, keys: Keys, insert: bool, out: Codes) -> int:
        return _probe(_read_only(keys), self._held, self._numbers, self._shift, insert, out)
