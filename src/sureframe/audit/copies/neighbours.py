"""Finds the pairs of signatures that are worth comparing, by hashing, in time that grows with their number.

Each signature gives a few *sketches*: short vectors that point the same way in a copy. Random planes turn a sketch into
64 bits, and sorting by those puts like sketches side by side. Other planes give other orders, and so more chances.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sureframe.audit.copies.thumbnails import SIGNATURE, Floats, centred, mirror_order
from sureframe.media.picture.convert import Pixels
from sureframe.sampling.timeline import Bools, Ints

_LENGTH = 32
_BITS = 64
_WINDOW = 3
"""How many that follow it in an order a sketch is compared with."""
_KEPT = 3
"""How many of its nearest neighbours each sketch keeps."""
_AT_ONCE = 1 << 14

Sketches = NDArray[np.int8]
"""Each row is a unit vector, and then the least cosine at which another is its neighbour, in 127ths."""
_UNIT = 127


class Search(NamedTuple):
    sketch: Callable[[Pixels], Sketches]
    orders: int
    is_for_trims: bool


def _motion_sketches(signatures: Pixels) -> Sketches:
    """Of how each signature's thumbnails differ from their mean, which tells a fixed camera's clips apart."""
    detail = _detail(signatures)
    detail -= detail.mean(1, keepdims=True)
    mixer = _planes(0, SIGNATURE.times * _LENGTH)[:, :_LENGTH]
    return _sketches(detail.reshape(-1, len(mixer)) @ mixer, 0.88)


def _frame_sketches(slot: int, signatures: Pixels) -> Sketches:
    return _sketches(_detail(signatures[:, [slot]])[:, 0], 0.98)


def _mean_sketches(signatures: Pixels) -> Sketches:
    """A trim changes a video's mean picture by as much more as its pictures vary."""
    detail = _detail(signatures)
    means = detail.mean(1)
    variation = detail.var(1).sum(1) / (np.square(means).sum(1) + 1)
    return _sketches(means, np.maximum(0.65, 0.98 - 0.2 * variation))


IN_STEP = Search(_motion_sketches, 10, is_for_trims=False)
"""Finds most copies that are whole."""
FOR_THE_REST = (
    Search(functools.partial(_frame_sketches, SIGNATURE.times // 2), 3, is_for_trims=False),
    Search(_mean_sketches, 24, is_for_trims=True),
    Search(functools.partial(_frame_sketches, 0), 3, is_for_trims=True),
    Search(functools.partial(_frame_sketches, -1), 3, is_for_trims=True),
)


def near_pairs(sketches: Sketches, orders: int, is_allowed: Callable[[Ints, Ints], Bools]) -> Ints:
    """Pairs of row numbers, N x 2, in which one is among the nearest that were found for the other."""
    count = len(sketches)
    nearest = np.full((count, _KEPT), -1, np.int32)
    scores = np.repeat(sketches[:, _LENGTH:].astype(np.float32) * _UNIT, _KEPT, 1)
    sketches = np.ascontiguousarray(sketches[:, :_LENGTH])
    for seed in range(orders):
        order = np.argsort(_codes(sketches, seed), kind="stable")
        for start in range(0, count, _AT_ONCE):
            rows = order[start : start + _AT_ONCE + _WINDOW]
            vectors = sketches[rows].astype(np.float32)
            floors = scores[rows, -1]
            for gap in range(1, min(_WINDOW + 1, len(rows))):
                found = np.einsum("ni,ni->n", vectors[:-gap], vectors[gap:])
                at = np.flatnonzero(found > np.minimum(floors[:-gap], floors[gap:]))
                at = at[is_allowed(rows[at], rows[at + gap])]
                _offer(nearest, scores, rows[at], rows[at + gap], found[at])
                _offer(nearest, scores, rows[at + gap], rows[at], found[at])
    ones, slots = np.nonzero(nearest >= 0)
    return distinct_pairs(np.stack([ones, nearest[ones, slots]], 1))


def distinct_pairs(pairs: Ints) -> Ints:
    """Each pair once, with its lower number first."""
    packed = np.unique(pairs.min(1) << 32 | pairs.max(1))
    return np.stack([packed >> 32, packed & 0xFFFFFFFF], 1)


def _offer(nearest: NDArray[np.int32], scores: Floats, rows: Ints, others: Ints, found: Floats) -> None:
    """Each row takes its other in place of its worst neighbour, which is its last, if that is better and new."""
    is_taken = (found > scores[rows, -1]) & (nearest[rows] != others[:, None]).all(1)
    rows = rows[is_taken]
    nearest[rows, -1] = others[is_taken]
    scores[rows, -1] = found[is_taken]
    best_first = np.argsort(-scores[rows], 1)
    nearest[rows] = np.take_along_axis(nearest[rows], best_first, 1)
    scores[rows] = np.take_along_axis(scores[rows], best_first, 1)


def _codes(sketches: Sketches, seed: int) -> NDArray[np.uint64]:
    codes = np.empty(len(sketches), np.uint64)
    for start in range(0, len(sketches), _AT_ONCE):
        sides = sketches[start : start + _AT_ONCE].astype(np.float32) @ _planes(seed, _LENGTH) > 0
        codes[start : start + _AT_ONCE] = np.packbits(sides).view(">u8")
    return codes


@functools.cache
def _planes(seed: int, length: int) -> Floats:
    """A scan and its report must find the same pairs, and NumPy keeps RandomState's numbers from release to release."""
    return np.random.RandomState(seed).standard_normal((length, _BITS)).astype(np.float32)


def _sketches(vectors: Floats, least_cosine: float | Floats) -> Sketches:
    sketches = np.empty((len(vectors), _LENGTH + 1), np.int8)
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-3
    sketches[:, :_LENGTH] = np.round(vectors * (_UNIT / lengths))
    sketches[:, _LENGTH] = least_cosine * _UNIT
    return sketches


def _detail(signatures: Pixels) -> Floats:
    detail: Floats = centred(signatures, SIGNATURE).reshape(-1, SIGNATURE.cells) @ _symmetric_detail()
    return detail.reshape(*signatures.shape[:2], _LENGTH)


@functools.cache
def _symmetric_detail() -> Floats:
    """Takes from a thumbnail the waves that a mirror leaves alone.

    Finer ones are given more weight, since the broadest are much the same in most pictures, as a bright sky is.
    """
    side = SIGNATURE.side
    waves = np.cos(np.pi * np.arange(side)[:, None] * (np.arange(side) + 0.5) / side)
    waves /= np.linalg.norm(waves, axis=1, keepdims=True)
    chroma = np.eye(SIGNATURE.cells)[SIGNATURE.luma_cells :: 2]
    columns = list(chroma + chroma[:, mirror_order(SIGNATURE)])
    frequencies = [(down, across) for down in range(side) for across in range(0, side, 2)]
    frequencies.sort(key=lambda pair: np.hypot(*pair))
    for down, across in frequencies[1 : 1 + _LENGTH - len(columns)]:
        column = np.zeros(SIGNATURE.cells)
        column[: SIGNATURE.luma_cells] = np.outer(waves[down], waves[across]).ravel()
        columns.append(column * np.hypot(down, across))
    return np.stack(columns, 1).astype(np.float32)
