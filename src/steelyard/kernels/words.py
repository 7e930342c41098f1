"""From UTF-8 text to the keys of its words, and from those to rows of a sparse matrix.

A saved model holds buckets of these keys, so the hash is fixed for ever: FNV-1a, then `hashing.mix`.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from steelyard.contracts.arrays import Flags, Floats, Indices, Keys
from steelyard.kernels.compiling import kernel
from steelyard.kernels.hashing import mix

_BASIS, _PRIME = np.uint64(0xCBF29CE484222325), np.uint64(0x100000001B3)
Places = NDArray[np.int32]


@kernel
def find_words(
    offsets: Indices, text: NDArray[np.uint8], letters: Flags, ngrams: int, keys: Keys, spans: Indices, starts: Indices
) -> None:
    """A word is a run of bytes that are `letters`. Runs of up to `ngrams` words count too.

    Those of text i are written from starts[i] on, with their first and last bytes in `spans` unless that is empty.
    """
    found, recent, firsts = 0, np.zeros(ngrams, np.uint64), np.zeros(ngrams, np.int64)
    for i in range(len(offsets) - 1):
        starts[i], at, stop, words = found, offsets[i], offsets[i + 1], 0
        while at < stop:
            first, state = at, _BASIS
            while at < stop and letters[text[np.uint64(at)]]:
                state = (state ^ np.uint64(text[np.uint64(at)])) * _PRIME
                at += 1
            if at > first:
                words += 1
                for run in range(min(words, ngrams) - 1, -1, -1):
                    recent[run] = mix(recent[run - 1] if run else _BASIS, state)
                    firsts[run] = firsts[run - 1] if run else first
                    keys[found] = recent[run]
                    if len(spans):
                        spans[found, 0], spans[found, 1] = firsts[run], at
                    found += 1
            at += 1
    starts[-1] = found


@kernel
def copy_spans(text: NDArray[np.uint8], letters: Flags, spans: Indices, out: NDArray[np.uint8]) -> None:
    """As much of each as fits its line, with one space between words."""
    for i in range(len(spans)):
        length = 0
        for at in range(spans[i, 0], spans[i, 1]):
            if length < out.shape[1] and (letters[text[at]] or letters[text[at - 1]]):
                out[i, length] = text[at] if letters[text[at]] else 32
                length += 1


@kernel
def bucket_of(key: Any, buckets: int) -> Any:
    """Of one key, or of each in an array."""
    return ((key >> np.uint64(32)) * np.uint64(buckets)) >> np.uint64(32)


@kernel
def count_columns(
    keys: Keys, starts: Indices, columns: Places, indptr: Places, indices: Places, counts: Floats
) -> None:
    """`columns` has that of each bucket, or -1. A column that a row meets twice gets one entry."""
    found, last = 0, np.full(columns.max() + 1, -1, np.int32)
    for i in range(len(starts) - 1):
        indptr[i] = found
        for key in keys[starts[i] : starts[i + 1]]:
            column = columns[bucket_of(key, len(columns))]
            if column >= 0 and last[column] >= indptr[i]:
                counts[last[column]] += 1
            elif column >= 0:
                last[column], indices[found], counts[found] = found, column, 1.0
                found += 1
    indptr[-1] = found
