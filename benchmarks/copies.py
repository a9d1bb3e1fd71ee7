"""How many copies of real footage a scan finds, what it wrongly groups, and what finding them costs.

python benchmarks/copies.py [ROWS]    # How many rows to group, if not a million.
"""

import base64
import contextlib
import itertools
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import copy_clips
import numpy as np

import sureframe
from sureframe.audit.copies import thumbnails
from sureframe.audit.copies.families import find_copies
from sureframe.audit.scan import blanks, examine_file
from sureframe.audit.scan.row import ScanRow
from sureframe.audit.scan.row_store import ScanRows

from measure import quiet, ratio, show

BLOCK = 10_000
ROUNDS = 2


def scanned_rows(paths):
    with tempfile.TemporaryDirectory() as folder:
        sureframe.scan(paths, folder, index_cache=False)
        with contextlib.closing(ScanRows(folder)) as rows:
            return list(rows.latest_rows()), sureframe.report(folder).summary["near_duplicates"]


def found_by_kind(groups, names):
    """For each kind, how many of those originals are in one group with their copy."""
    group_of = {source: number for number, group in enumerate(groups) for source in group}
    originals = copy_clips.originals()
    found = dict.fromkeys(copy_clips.KINDS, 0)
    for name, copies in copy_clips.copies().items():
        for kind, path in copies.items():
            found[kind] += name in names and group_of.get(str(path), -1) == group_of.get(str(originals[name]))
    return found


def false_groups(groups):
    video_of = {str(path): name for name, path in copy_clips.originals().items()}
    video_of |= {str(path): name for name, copies in copy_clips.copies().items() for path in copies.values()}
    return sum(len({video_of.get(source, source) for source in group}) > 1 for group in groups)


def rates(groups):
    sets = [set(names) & set(copy_clips.originals()) for names in (copy_clips.TUNED_ON, copy_clips.HELD_OUT)]
    found = [found_by_kind(groups, names) for names in sets]
    rows = [(kind, *(one[kind] for one in found)) for kind in copy_clips.KINDS]
    shares = (sum(one.values()) / len(one) / len(names) for one, names in zip(found, sets, strict=True))
    rows.append(("**All**", *(f"**{share:.0%}**" for share in shares)))
    show(["Copies found", f"Of {len(sets[0])} videos tuned on", f"Of {len(sets[1])} held out"], rows)


def cpu_of_scan(paths, *, has_signatures):
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        if not has_signatures:
            stack.enter_context(mock.patch.object(examine_file, "signature_of", lambda _: thumbnails.NOTHING))
            stack.enter_context(mock.patch.object(blanks, "_FEWEST_SAMPLES", 9))
        started = time.process_time()
        sureframe.scan(paths, folder, isolate=False, workers=1, index_cache=False)
        return time.process_time() - started


def scan_cost(paths):
    """CPU time, against a scan that looks neither for near duplicates nor for clips that are mostly blank."""
    times = [[cpu_of_scan(paths, has_signatures=has) for has in (True, False)] for _ in range(ROUNDS)]
    return f"{ratio(*zip(*times, strict=True)):.2f}x"


def made_rows(template, count):
    """Rows of videos that don't exist, whose pictures have more broad detail than fine, as real ones do.

    Every tenth is the one before, with the noise of another encoding.
    """
    random = np.random.default_rng(0)
    grid = thumbnails.SIGNATURE
    steps = np.arange(grid.side)
    waves = np.cos(np.pi * steps[:, None] * (steps + 0.5) / grid.side)
    strengths = 1 / (1 + np.hypot(steps[:, None], steps)).reshape(-1, 1) ** 1.5
    mixer = np.eye(grid.cells, dtype=np.float32) / 5
    mixer[: grid.luma_cells, : grid.luma_cells] = np.kron(waves, waves) * strengths
    durations = random.uniform(2, 20, BLOCK)
    durations[1::10] = durations[::10]
    videos = [template.video._replace(duration=duration) for duration in durations.tolist()]
    for first in range(0, count, BLOCK):
        changes = random.standard_normal((BLOCK, grid.times, grid.cells), np.float32)
        changes[:, 1:] *= np.exp(random.uniform(-3, 0, (BLOCK, 1, 1)))
        levels = 128 + 35 * changes.cumsum(1).reshape(-1, grid.cells) @ mixer
        levels = levels.reshape(BLOCK, -1)
        levels[1::10] = levels[::10] + random.normal(0, 0.4, levels[::10].shape)
        levels = levels.round().clip(0, 255).astype(np.uint8)
        for number, signature, video in zip(itertools.count(first), levels, videos):
            yield ScanRow(
                status="ok",
                source=f"/made/up/{number // 1000:04}/{number:011}.mp4",
                video=video,
                head_digest=f"{number:016x}",
                signature=thumbnails.VERSION + base64.b64encode(signature).decode(),
            )


def group_many(real, count):
    """It runs in a new process, so that its peak memory is its own."""
    making = 0.0

    def rows():
        nonlocal making
        made = made_rows(real[0], count)
        while True:
            before = time.process_time()
            block = list(itertools.islice(made, BLOCK))
            making += time.process_time() - before
            if not block:
                break
            yield from block
        yield from real

    started = time.process_time()
    copies = find_copies(rows())
    seconds = time.process_time() - started - making
    return copies, seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main(count=1_000_000):
    quiet()
    originals = list(copy_clips.originals().values())
    copies = [path for kinds in copy_clips.copies().values() for path in kinds.values()]
    look_alikes = copy_clips.look_alikes()
    real, groups = scanned_rows([*originals, *copies, *look_alikes])
    rates(groups)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        many, seconds, megabytes = pool.submit(group_many, real, count).result()
    real_families = [
        family for family in many.families if not all(key.startswith("/made/") for key in family)
    ]
    found = sum(found_by_kind(real_families, copy_clips.originals()).values())
    # Each original has one kind of copy, and they take the kinds in turn.
    kinds = len(copy_clips.KINDS)
    one_copy_each = [copies[number * kinds + number % kinds] for number in range(len(originals))]
    rows = [
        (f"False groups, with {len(look_alikes)} distinct videos that look alike", false_groups(groups)),
        ("A scan's CPU time, against one that skips the search", scan_cost(originals)),
        ("The same, if every video has a copy", scan_cost(originals + one_copy_each)),
        (f"Grouping those among {count:,} made-up rows", f"{seconds:.0f} s of CPU, {megabytes:,.0f} MB"),
        ("Real copies that are then found", f"{found / len(copies):.0%}"),
    ]
    show(["Also", "Result"], rows)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
