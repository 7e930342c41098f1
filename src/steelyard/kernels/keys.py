"""Numbering 64-bit keys, which stand in for levels and clusters of any type."""

import numpy as np

from steelyard.contracts.arrays import Codes, Keys
from steelyard.kernels.compiling import kernel

ABSENT = np.uint32(2**32 - 1)


@kernel
def _probe(keys: Keys, held: Keys, numbers: Codes, shift: np.uint64, insert: bool, out: Codes) -> int:
    """Open addressing. Inserted keys are numbered in order of appearance; returns how many were new."""
    mask = np.uint64(len(held) - 1)
    added = 0
    for i in range(len(keys)):
        key = keys[i]
        place = (key * np.uint64(0x9E3779B97F4A7C15)) >> shift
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
        # Always read-only, as Polars' arrays are, so that the kernel is compiled once.
        frozen = np.ascontiguousarray(keys).view()
        frozen.flags.writeable = False
        return _probe(frozen, self._held, self._numbers, self._shift, insert, out)
