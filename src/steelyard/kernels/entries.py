"""Putting a matrix's entries in order.

Loose entries are three lines of codes: a slot, the other side's id, and the bits of a 32-bit value. A slot is an id
times PURPOSES, plus what the entry is for. In order, they are where each slot starts, the other ids and the values.
"""

import numpy as np

from steelyard.contracts.arrays import Codes, Indices, Singles
from steelyard.kernels.compiling import kernel
from steelyard.kernels.hashing import uniform

TRAINING, TUNING, CALIBRATION, PURPOSES = range(4)
MEAN, SUM, LAST = range(3)
Ordered = tuple[Indices, Codes, Singles]


@kernel
def assign(key: np.uint64, share: float, loose: Codes) -> None:
    """From ids to slots. A pair's purpose is its hash, so that its repeats stay together."""
    for at in range(loose.shape[1]):
        place = uniform(key, np.uint64(loose[0, at]) << np.uint64(32) | np.uint64(loose[1, at]))
        loose[0, at] = PURPOSES * loose[0, at] + (place < share) + (place < 2 * share)


@kernel
def find_bands(slots: Codes, bands: Codes, out: Codes) -> None:
    for at in range(len(slots)):
        out[at] = bands[slots[at] // np.uint32(PURPOSES)]


@kernel
def put_in_order(loose: Codes, first: int, starts: Indices, others: Codes, bits: Codes) -> None:
    """`starts` begins as zeros, and is for the slots from `first` on."""
    slots = loose[0]
    for at in range(len(slots)):
        starts[np.uint64(slots[at] - first + 1)] += 1
    total = 0
    for slot in range(1, len(starts)):
        starts[slot], total = total, total + starts[slot]
    for at in range(len(slots)):
        own = np.uint64(slots[at] - first + 1)
        place = np.uint64(starts[own])
        others[place], bits[place] = loose[1, at], loose[2, at]
        starts[own] += 1


@kernel
def merge_repeats(entries: Ordered, places: Indices, rule: int, shift: float) -> tuple[int, int]:
    """In place. `places` has -1 for each other id, and values are less `shift`. Returns one pair that repeated."""
    starts, others, values = entries
    kept, stop, repeated = 0, 0, (-1, -1)
    counts, sums = np.empty(min(len(places), len(values))), np.empty(min(len(places), len(values)))
    for slot in range(len(starts) - 1):
        start, stop, first = stop, starts[slot + 1], kept
        for at in range(np.uint64(start), np.uint64(stop)):
            other, value = others[at], values[at]
            if places[other] < first:
                own = np.uint64(kept)
                places[other], others[own], values[own] = kept, other, value
                counts[np.uint64(kept - first)], kept = 1, kept + 1
                continue
            place, repeated = places[other] - first, (slot // PURPOSES, int(other))
            sums[place] = value + (values[first + place] if counts[place] == 1 else sums[place])
            counts[place] += 1
            total = sums[place] + (counts[place] - 1) * shift
            values[first + place] = value if rule == LAST else total if rule == SUM else sums[place] / counts[place]
        starts[slot + 1] = kept
    return repeated


@kernel
def transpose(entries: tuple[Indices, Codes, Codes], first: int, purposes: tuple[int, int], loose: Codes) -> None:
    """Those with a range of purposes, as the other side's loose entries. `first` is the first id."""
    (starts, others, bits), place = entries, np.uint64(0)
    for own in range(len(starts) // PURPOSES):
        for purpose in range(purposes[0], purposes[1]):
            slot = PURPOSES * own + purpose
            for at in range(np.uint64(starts[slot]), np.uint64(starts[slot + 1])):
                loose[0, place], loose[1, place], loose[2, place] = (
                    PURPOSES * others[at] + purpose,
                    first + own,
                    bits[at],
                )
                place += np.uint64(1)
