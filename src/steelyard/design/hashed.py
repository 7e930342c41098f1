"""`text()` and `hash()`: words or labels, hashed into buckets. Each bucket that has rows is one sparse column."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy import sparse

from steelyard.contracts.arrays import Flags, Floats, Indices, Keys
from steelyard.kernels import loops, words
from steelyard.kernels.keys import KeyIndex, read_only

FEATURES, MOST_FEATURES, MOST_NGRAMS = 2**20, 2**24, 4
_NAME_BYTES = 48
_LEAST_ROOM = 2**21
_IN_WORDS = np.array([byte > 127 or chr(byte).isalnum() or chr(byte) == "_" for byte in range(256)])
SEPARATOR = "\x1f"
"""Between the labels of a list."""
_IN_LABELS = np.arange(256) != ord(SEPARATOR)


@dataclass(frozen=True, eq=False)
class _Found:
    keys: Keys
    starts: Indices
    spans: Indices
    text: NDArray[np.uint8]


@dataclass(frozen=True, eq=False)
class Hashed:
    function: str
    features: int = FEATURES
    ngrams: int = 1
    binary: bool = False
    buckets: Indices = field(default_factory=lambda: np.empty(0, np.int64), repr=False)
    names: list[str] = field(default_factory=list, repr=False)
    """Of the commonest word in each."""
    row_bytes: int = 0

    @property
    def letters(self) -> Flags:
        return _IN_WORDS if self.function == "text" else _IN_LABELS

    def find(self, texts: pl.Series, spans: bool = False) -> _Found:
        if self.function == "text":
            # The kernel takes any byte beyond ASCII for part of a word.
            texts = texts.str.to_lowercase().str.replace_all(r"[^\w\x00-\x7f]", " ")
        array = texts.fill_null("").rechunk().to_arrow(compat_level=pl.CompatLevel.oldest())
        offsets = np.frombuffer(array.buffers()[1] or bytes(8), np.int64, len(array) + 1, 8 * array.offset)
        text = read_only(np.frombuffer(array.buffers()[2] or b"", np.uint8))
        # Pages that are never written cost nothing.
        most = self.ngrams * (int(offsets[-1] - offsets[0]) + len(texts)) // 2 + 1
        found = _Found(
            np.empty(most, np.uint64), np.empty(len(texts) + 1, np.int64), np.empty((most * spans, 2), np.int64), text
        )
        words.find_words(read_only(offsets), text, self.letters, self.ngrams, found.keys, found.spans, found.starts)
        return replace(found, keys=found.keys[: found.starts[-1]])

    @cached_property
    def _columns(self) -> NDArray[np.int32]:
        columns = np.full(self.features, -1, np.int32)
        columns[self.buckets] = np.arange(len(self.buckets))
        return columns

    def matrix(self, texts: pl.Series) -> sparse.csr_array:
        """A word that the fit never saw counts for nothing."""
        found = self.find(texts)
        indptr, indices = np.empty(len(texts) + 1, np.int32), np.empty(len(found.keys), np.int32)
        counts = np.empty(len(indices))
        words.count_columns(found.keys, found.starts, self._columns, indptr, indices, counts)
        values = np.ones(indptr[-1]) if self.binary else counts[: indptr[-1]]
        return sparse.csr_array((values, indices[: indptr[-1]], indptr), (len(texts), len(self.buckets)))

    def joined(self, other: Hashed) -> Hashed:
        """With the buckets of both. Names that are known stay."""
        buckets, places = np.unique(np.concatenate([self.buckets, other.buckets]), return_index=True)
        names = self.names + other.names
        return replace(other, buckets=buckets, names=[names[place] for place in places.tolist()])

    def to_record(self) -> dict[str, Any]:
        return {"buckets": self.buckets, "names": self.names}

    def restored(self, saved: dict[str, Any]) -> Hashed:
        hashed = replace(self, buckets=np.asarray(saved["buckets"], np.int64), names=list(map(str, saved["names"])))
        if np.count_nonzero(hashed._columns >= 0) != len(hashed.names) or hashed.buckets.shape != (len(hashed.names),):
            raise ValueError("its words and their buckets differ in number")
        return hashed


class Vocabulary:
    """Counts words. Past its room it keeps just the commonest so far in each bucket."""

    def __init__(self, hashed: Hashed) -> None:
        self._hashed, self._words, self._rows = hashed, 0, 0
        self._index = KeyIndex(np.empty(0, np.uint64))
        self._counts, self._names = np.zeros(0), [np.empty((0, _NAME_BYTES), np.uint8)]

    def update(self, texts: pl.Series) -> None:
        found = self._hashed.find(texts, spans=True)
        self._words, self._rows = self._words + len(found.keys), self._rows + len(texts)
        examples = self._add(found.keys, np.ones(len(found.keys)))
        self._names.append(np.zeros((len(examples), _NAME_BYTES), np.uint8))
        words.copy_spans(found.text, self._hashed.letters, found.spans[examples], self._names[-1])
        self._make_room()

    def merge(self, other: Self) -> None:
        self._words, self._rows = self._words + other._words, self._rows + other._rows
        self._names.append(np.concatenate(other._names)[self._add(other._index.keys, other._counts)])
        self._make_room()

    def _add(self, keys: Keys, counts: Floats) -> Indices:
        """Where each new key can be found."""
        known, numbers = len(self._index), self._index.add(keys)
        self._counts = np.pad(self._counts, (0, len(self._index) - known))
        loops.add_by_code(numbers, counts, self._counts)
        new, examples = np.flatnonzero(numbers >= known), np.empty(len(self._index) - known, np.int64)
        examples[numbers[new] - known] = new
        return examples

    def _commonest(self) -> tuple[Indices, Indices]:
        buckets = words.bucket_of(self._index.keys, self._hashed.features).astype(np.int64)
        order = np.lexsort((self._index.keys, -self._counts, buckets))
        firsts = order[np.diff(buckets[order], prepend=-1) > 0]
        return buckets[firsts], firsts

    def _make_room(self) -> None:
        if len(self._index) > max(_LEAST_ROOM, 2 * self._hashed.features):
            kept = self._commonest()[1]
            self._index, self._counts = KeyIndex(self._index.keys[kept]), self._counts[kept]
            self._names = [np.concatenate(self._names)[kept]]

    def result(self) -> Hashed:
        buckets, kept = self._commonest()
        spelled = np.concatenate(self._names)[kept].view(f"S{_NAME_BYTES}").ravel().tolist()
        names = [
            name.decode(errors="ignore") + (f"... #{bucket}" if len(name) == _NAME_BYTES else "")
            for name, bucket in zip(spelled, buckets.tolist(), strict=True)
        ]
        return replace(
            self._hashed, buckets=buckets, names=names, row_bytes=int(12 * self._words / max(self._rows, 1)) + 5
        )
