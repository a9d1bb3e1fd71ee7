"""Says whether two videos are copies, from their signatures or their tracks. All amounts are in levels from 0 to 255.

Looking alike is not enough, since all of a fixed camera's clips do. Copies also *move* alike, for at least half of
their length, and nowhere differ by much more than encoding explains.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from sureframe.audit.copies.thumbnails import (
    SIGNATURE,
    TRACK,
    Floats,
    centred,
    interpolated,
    mirror_order,
)
from sureframe.media.picture.convert import Pixels
from sureframe.sampling.timeline import Bools

LEAST_KEPT = 0.76
"""A copy has at least this share of its original's length: a fifth may be gone, and a frame or two."""
SAME_LENGTH = 0.15
"""Seconds by which a change of frame rate alone may change a video's length."""
_MOST_GAIN = 1.2
"""A wrong tag for the range of levels changes the contrast by 1.16."""
_NOISE = 1.5
"""What encoding leaves in a usual cell."""

# A step from one thumbnail to a later one is judged by the cell that changes most, and by its ``_mismatch``.
_LEAST_MOTION = 2.0
_CLEAR_MOTION = 6.0
_AGREES = 0.3
_AGREES_IF_FAINT = 0.65
"""Encoding adds to motion that isn't clear about as much as there is."""
_DISAGREES = 0.7
_TRACK_LAG = 3

_MOST_PLAIN = 0.75
_PLAIN_LEVELS = 3
"""A thumbnail is plain if over that share of its cells are within so many levels."""

_SURE_DIFFERENCE = 6.0
_TRACK_DIFFERENCE = 12.0
# On average over a video's length, encoding leaves less. Other words over the same footage leave more.
_SURE_LASTING_DIFFERENCE = 3.5
_TRACK_LASTING_DIFFERENCE = 8.0
# Encoding spreads its errors over the picture. A passer-by, or other words on a slide, is all in a few cells.
_SURE_PROMINENCE = 2.5
_TRACK_PROMINENCE = 3.0
_ROUNDING = 0.5
_BLUR = 0.6
"""Two tracks blur time a little differently. So a cell may also differ by this share of how fast it changes."""
_SHIFTS_PER_STEP = 4
_OVERHANG = 0.02


def are_distinctive(signatures: Pixels) -> Bools:
    """For each signature, whether there is enough in it to know a copy by.

    Black clips and most title cards don't move. Where a small thing moves on a plain ground, thumbnails show its path
    but not what it is.
    """
    thumbnails = centred(signatures, SIGNATURE)
    moves = np.count_nonzero(_peak(_motion(thumbnails, 1)) >= _LEAST_MOTION, axis=-1) >= 3
    luma = np.sort(signatures[..., : SIGNATURE.luma_cells], kind="stable")
    cells = round(_MOST_PLAIN * SIGNATURE.luma_cells)
    is_plain = (luma[..., cells:] - luma[..., :-cells]).min(-1) <= _PLAIN_LEVELS
    enough: Bools = moves & (is_plain.mean(-1) <= 0.5)
    return enough


def are_same(ones: Pixels, others: Pixels) -> Bools:
    """For each pair of signatures, whether they agree so closely, frame for frame, that no track is needed."""
    first, second = _comparable(ones, others)
    is_close = _peak(first - second).max(-1) <= _SURE_DIFFERENCE
    is_close &= _peak((first - second).mean(-2)) <= _SURE_LASTING_DIFFERENCE
    is_close &= _prominence(first - second, 0.0) <= _SURE_PROMINENCE
    agrees, disagrees = _steps(first, second, 1, _AGREES)
    same: Bools = is_close & (agrees.mean(-1) >= 0.5) & ~disagrees.any(-1)
    return same


def may_be_trimmed(durations: NDArray[np.float64], others: NDArray[np.float64]) -> Bools:
    """For each pair, whether the lengths differ as a trim makes them, and by more than another frame rate does."""
    longer = np.maximum(durations, others)
    shorter = np.minimum(durations, others)
    is_shorter = longer - shorter > np.minimum(SAME_LENGTH, 0.02 * longer)
    differ: Bools = is_shorter & (shorter >= LEAST_KEPT * longer)
    return differ


def are_doubtful(ones: Pixels, others: Pixels, is_trim_possible: Bools) -> Bools:
    """For each pair of signatures, whether they are alike enough for their tracks to be worth making."""
    first, second = _comparable(ones, others)
    noise = _NOISE * np.sqrt(SIGNATURE.cells)
    contrast = np.sqrt(_squared(first).mean(-1))
    agrees, _ = _steps(first, second, 1, _AGREES_IF_FAINT)
    in_step = np.median(np.sqrt(_squared(first - second)), axis=-1) <= 0.3 * contrast + noise
    in_step &= np.count_nonzero(agrees, axis=-1) >= 3

    # After a trim, each sampled frame lies between two of the original's. So it is nearer to one of those than they
    # are to their own mean, and the two means are closer still.
    means = first.mean(-2, keepdims=True)
    other_means = second.mean(-2, keepdims=True)
    spread = np.sqrt(np.maximum(_squared(first - means).mean(-1), _squared(second - other_means).mean(-1)))
    distances = _squared(first)[:, :, None] + _squared(second)[:, None] - 2 * first @ second.swapaxes(1, 2)
    slots = np.arange(SIGNATURE.times)
    distances[:, np.abs(slots[:, None] - slots) > 2] = np.inf
    nearest = np.sqrt(np.median(distances.min(-1).clip(0), axis=-1))
    is_between = nearest <= np.minimum(0.85 * spread, 0.7 * contrast) + noise
    # Among many cuts no two sampled frames may be alike, but a trim at one end leaves the other.
    ends = np.sqrt(_squared(first[:, [0, -1]] - second[:, [0, -1]]))
    is_between |= (ends + noise <= 0.2 * np.sqrt(_squared(first[:, [0, -1]]))).any(-1) & (
        spread >= 0.7 * contrast
    )
    is_between &= np.sqrt(_squared(means - other_means))[:, 0] <= 0.6 * spread + noise
    # A part of the picture that is steady in both, and differs, rules out a copy.
    unsteadiness = first.std(-2) + second.std(-2)
    differs = (np.abs(means - other_means)[:, 0] > _TRACK_DIFFERENCE + 1.5 * unsteadiness).any(-1)
    doubtful: Bools = (in_step | (is_between & is_trim_possible)) & ~differs
    return doubtful


def is_copy(whole: Pixels, part: Pixels, length: float) -> bool:
    """Whether the second track's video is a copy of the first's. ``length`` is its share of that one's duration."""
    if LEAST_KEPT <= length < 1 and _lies_in(whole, part, length):
        return True
    return _lies_in(whole, part, 1.0)  # All of it, at any speed.


def _lies_in(whole: Pixels, part: Pixels, length: float) -> bool:
    second = centred(part, TRACK) * part.any(1, keepdims=True)
    first = centred(whole, TRACK) * whole.any(1, keepdims=True)
    places, second = _best_shift(first, second, length)
    first = interpolated(first, places)
    # Damage leaves a thumbnail unknown, and the ends may overhang.
    is_known = part.any(1) & (np.interp(places, np.arange(TRACK.times), whole.any(1)) == 1)
    is_known[[0, -1]] = False
    first[~is_known] = 0
    second[~is_known] = 0
    second = _with_contrast_of(first, second)

    agrees, disagrees = _steps(first, second, _TRACK_LAG, _AGREES_IF_FAINT)
    if agrees.mean() < 0.5 or np.count_nonzero(disagrees) > _TRACK_LAG:
        return False
    if _peak((first - second)[is_known].mean(0)) > _TRACK_LASTING_DIFFERENCE:
        return False
    differences = (first - second)[1:-1]
    blurs = _blur(first), _blur(second)
    # A shift in time explains a difference only where both change.
    is_inner = is_known[1:-1]
    if _prominence(differences[is_inner], np.minimum(*blurs)[is_inner]) > _TRACK_PROMINENCE:
        return False
    is_different = (np.abs(differences) > _TRACK_DIFFERENCE + np.maximum(*blurs)).any(1)
    return bool(np.count_nonzero(is_different) <= 2)


def _blur(track: Floats) -> Floats:
    """For each thumbnail but the ends, by how much each cell may differ because it is changing."""
    change = np.abs(np.diff(track, axis=0))
    return np.asarray(_BLUR * np.maximum(change[:-1], change[1:]), np.float32)


def _prominence(differences: Floats, explained: Floats | float) -> Floats:
    """In a usual thumbnail, how many times more its worst cell differs than most of its cells do."""
    sizes = np.abs(differences)
    most = 3 * sizes.shape[-1] // 4
    noise = np.partition(sizes, most)[..., most] + _ROUNDING
    prominence: Floats = np.median((sizes - explained).max(-1) / noise, axis=-1)
    return prominence


def _comparable(ones: Pixels, others: Pixels) -> tuple[Floats, Floats]:
    """Centred signatures. Each of the others is mirrored if that makes it more like its partner."""
    first = centred(ones, SIGNATURE)
    second = centred(others, SIGNATURE)
    mirrored = second[..., mirror_order(SIGNATURE)]
    gain = np.einsum("nti,nti->n", first, mirrored - second)
    return first, _with_contrast_of(first, np.where(gain[:, None, None] > 0, mirrored, second))


def _steps(first: Floats, second: Floats, lag: int, faint_limit: float) -> tuple[Bools, Bools]:
    """For each step, whether both clearly move alike, and whether they clearly don't. Many are neither."""
    motion = _motion(first, lag)
    other = _motion(second, lag)
    peak = np.maximum(_peak(motion), _peak(other))
    mismatch = _mismatch(motion, other)
    is_clear = peak >= _CLEAR_MOTION
    agrees = (peak >= _LEAST_MOTION) & (mismatch <= np.where(is_clear, _AGREES, faint_limit))
    return agrees, is_clear & (mismatch >= _DISAGREES)


def _peak(values: Floats) -> Floats:
    largest: Floats = np.abs(values).max(-1)
    return largest


def _squared(values: Floats) -> Floats:
    """The sum of squares along the last axis."""
    total: Floats = np.einsum("...i,...i->...", values, values)
    return total


def _with_contrast_of(first: Floats, second: Floats) -> Floats:
    gain = np.sqrt((_squared(first).sum(-1) + 1) / (_squared(second).sum(-1) + 1))
    scaled: Floats = second * gain.clip(1 / _MOST_GAIN, _MOST_GAIN)[..., None, None]
    return scaled


def _motion(thumbnails: Floats, lag: int) -> Floats:
    """The change from each thumbnail to a later one, at equal contrast. So a fade is no motion."""
    contrast = np.sqrt(_squared(thumbnails))[..., None] + 1e-3
    shapes = thumbnails / contrast
    least = np.minimum(contrast[..., lag:, :], contrast[..., :-lag, :])
    return np.asarray((shapes[..., lag:, :] - shapes[..., :-lag, :]) * least, np.float32)


def _mismatch(first: Floats, second: Floats) -> Floats:
    """0 for equal motion, and about 1 for motion that has nothing in common."""
    return np.asarray(_squared(first - second) / (_squared(first) + _squared(second) + 1e-3), np.float32)


def _best_shift(whole: Floats, part: Floats, length: float) -> tuple[NDArray[np.float64], Floats]:
    """The places of the part's thumbnails where it fits best, and the part, mirrored if need be."""
    count = round((1 - length + 2 * _OVERHANG) * TRACK.times * _SHIFTS_PER_STEP) + 1
    starts = np.linspace(-_OVERHANG, 1 - length + _OVERHANG, count)
    # A track's thumbnails lie evenly between its ends, and none on an end.
    steps = np.arange(TRACK.times)
    places = (starts[:, None] * (TRACK.times + 1) + length * (steps + 1) - 1).clip(0, TRACK.times - 1)
    before = np.minimum(places.astype(np.int64), TRACK.times - 2)
    weight = places - before
    # Each shift's correlation comes from products of whole thumbnails, which is far quicker than shifting them.
    sides = np.stack([part, part[:, mirror_order(TRACK)]])
    products = sides @ whole.T
    shared = products[:, steps, before] * (1 - weight) + products[:, steps, before + 1] * weight
    squares = _squared(whole)
    changes = _squared(np.diff(whole, axis=0))
    own = (
        squares[before] * (1 - weight)
        + squares[before + 1] * weight
        - changes[before] * weight * (1 - weight)
    )
    fits = shared.sum(-1) / np.sqrt(own.sum(-1) + 1)
    side, shift = np.unravel_index(fits.argmax(), fits.shape)
    return places[shift], sides[side]
