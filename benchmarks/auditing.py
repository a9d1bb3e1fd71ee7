"""Audits a made dataset of over 10,000 rows with planted faults, moves it, and trains from the clean manifest.

python benchmarks/auditing.py [FOLDER]    # The folder keeps the dataset and the report.
python benchmarks/auditing.py --million   # Times the grouping and the report of a million results.
"""

import csv
import functools
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from measure import FIXTURES, hardware, show

sys.path.insert(0, str(FIXTURES))
import numbered

CLIPS, FRAMES, SIZE = 10_000, 20, (48, 64)
LABELS = ("left", "right")
COLUMNS = ("path", "label", "start", "end", "caption")


def clip(seed, kind="moving"):
    """A bar that moves in its label's direction, over tiles that no other seed has."""
    tiles = np.random.default_rng(seed).integers(0, 140, (3, 4, 3), np.uint8).repeat(16, 0).repeat(16, 1)

    def picture(number):
        frame, step = tiles.copy(), 0 if kind == "frozen" else number
        left = 8 + 2 * step if seed % 2 else 48 - 2 * step
        frame[:, left : left + 8] = 255
        if kind == "one other frame" and number == 11:  # The scan samples frames 10 and 13.
            frame[:16] = 255
        if kind == "another ending" and number > 14:
            frame = frame[::-1]
        return {"black": 0 * frame, "dark": frame // 14}.get(kind, frame)

    # Black clips differ in length, so that they are not duplicates too.
    frames = FRAMES + (seed % 1000 if kind == "black" else 0)
    return numbered.encode(frames=frames, size=SIZE, picture=picture, params="cpu-independent=1")


def make(folder):
    """Returns the manifest's rows, each with what is wrong with it, and the groups of duplicates."""
    rows, groups = [], []

    def add(name, data, seed, fault=None, span=("", "")):
        if data is not None:
            (folder / name).write_bytes(data)
        row = dict(zip(COLUMNS, (name, LABELS[seed % 2], *span, f"Row {len(rows)}, a bar"), strict=True))
        rows.append((row, fault))
        return name

    folder.mkdir(parents=True)
    with ProcessPoolExecutor() as pool:
        clips = list(pool.map(clip, range(CLIPS), chunksize=200))
    for seed, data in enumerate(clips):
        add(f"{seed:05}.mp4", data, seed)
    for seed in range(200):
        copies = [("copy.mp4", "mp4"), ("copy.mkv", "matroska"), ("copy.ts", "mpegts")][seed % 3 :][
            : 1 + seed % 2
        ]
        label = seed + (seed % 10 == 0)
        data = {
            name: clips[seed] if kind == "mp4" else numbered.remux(clips[seed], kind) for name, kind in copies
        }
        names = [add(f"{seed:05}-{name}", data[name], label, "duplicates") for name in data]
        groups.append([f"{seed:05}.mp4", *names])
    for seed in range(200, 250):
        add(f"{seed:05}-frame.mp4", clip(seed, "one other frame"), seed)
        add(f"{seed:05}-ending.mp4", clip(seed, "another ending"), seed)
        add(f"{seed:05}.mp4", None, seed, span=(0, 0.4))
        add(f"{seed:05}.mp4", None, seed, span=(0.4, 5))
        add(f"{seed:05}.mp4", None, seed, "out_of_range", span=(0.8 + (seed - 200) / 2, 60))
    for seed in range(20_000, 20_050):
        for kind in ("black", "frozen", "dark"):
            add(f"{seed}-{kind}.mp4", clip(seed, kind), seed, None if kind == "dark" else kind)
        add(f"{seed}-broken.mp4", [b"", b"<html>Sign in", None][seed % 3], seed, "broken")
    for name, fault in (("hevc_hdr.mp4", "hdr"), ("h264_interlaced.ts", "interlaced")):
        add(name, (FIXTURES / "videos" / "good" / name).read_bytes(), 0, fault)
    with open(folder / "train.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS)
        writer.writeheader()
        writer.writerows(row for row, _ in rows)
    return rows, groups


def sureframe_command(*arguments):
    done = subprocess.run([sys.executable, "-m", "sureframe", *map(str, arguments)], stdout=-1, check=True)
    return json.loads(done.stdout)


def check(report, rows, groups):
    def planted(fault):
        return sorted(row["path"] for row, found in rows if found == fault)

    def names(sources):
        return [Path(source).name for source in sources]

    assert list(map(names, report["duplicates"])) == groups
    assert [names(found["sources"]) for found in report["label_conflicts"]] == groups[::10]
    assert report["flags"] == {name: len(planted(name)) for name in report["flags"]}
    assert [names(report["flagged"][name]) for name in ("black", "frozen")] == [
        planted("black"),
        planted("frozen"),
    ]
    assert names(row["source"] for row in report["flagged"]["out_of_range"]) == planted("out_of_range")
    assert report["counts"]["quarantined"] + report["counts"]["unreachable"] == len(planted("broken"))
    assert (report["needs_scan"], report["lapsed"]) == ({}, 0)


def train(manifest):
    """One epoch. Returns the rows that were sampled, and the accuracy on the last 1,000 before learning from them."""
    import torch

    import sureframe

    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(4 * 3 * 12 * 16, 2))
    optimiser, right = torch.optim.Adam(model.parameters(), 1e-3), []
    options = {"size": (12, 16), "dtype": torch.float32, "backends": ["pyav"], "index_cache": False}
    with sureframe.VideoDataset(manifest, 4, columns=["caption"], **options) as dataset:
        for batch in sureframe.VideoLoader(dataset, 64, shuffle=True):
            assert batch.ok.all() and all(batch.columns["caption"])
            scores = model(batch.frames)
            right += (scores.argmax(1) == batch.labels).tolist()
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(scores, batch.labels).backward()
            optimiser.step()
    return len(right), np.mean(right[-1000:])


def audit(folder):
    data, moved, results, steps = folder / "scraped", folder / "moved", folder / "quarantine", []

    def step(name, call, *arguments):
        started, found = time.perf_counter(), call(*arguments)
        steps.append((name, time.perf_counter() - started))
        return found

    rows, groups = step("Make the dataset", make, data)
    scan = functools.partial(
        sureframe_command, "scan", "--quarantine", results, "--index-cache", "off", "--json"
    )
    step(f"`scan` of {len(rows):,} rows", scan, data / "train.csv")
    report = functools.partial(sureframe_command, "report", results, "--json")
    check(step("`report --html`", report, "--html", folder / "report.html"), rows, groups)
    data.rename(moved)
    step("`quarantine rebase`", sureframe_command, "quarantine", "rebase", results, data, moved, "--json")
    again = step("`scan` after the move", scan, moved / "train.csv")
    assert again["examined"] == again["counts"]["unreachable"], "only the missing files are looked for again"
    drop = "--drop", "duplicates,black,frozen,out_of_range,hdr,interlaced"
    check(
        step("`report --clean-manifest`", report, "--clean-manifest", moved / "clean.csv", *drop),
        rows,
        groups,
    )
    kept = list(csv.DictReader(io.StringIO((moved / "clean.csv").read_text())))
    assert [row["caption"] for row in kept] == [row["caption"] for row, fault in rows if fault is None]
    count, accuracy = step("Train for one epoch", train, moved / "clean.csv")
    assert count == len(kept)
    show(["Step", "Seconds"], steps)
    print(
        f"Everything planted was found, and nothing else. {count:,} rows trained to {accuracy:.1%} accuracy."
    )


def million(folder):
    """One real row is copied with other names and digests. Every tenth result repeats the one before."""
    from sureframe.audit.report.clips import Grouper, ListedClip

    (folder / "a.mp4").write_bytes(clip(0))
    sureframe_command("scan", folder / "a.mp4", "--quarantine", folder, "--json")
    (path,) = folder.glob("scan/rows-*.jsonl")
    row, random = json.loads(path.read_text()), np.random.default_rng(0)
    del row["signature"]  # copies.py times the search for near duplicates.
    digests = [random.bytes(16).hex() for _ in range(1_000_000)]
    digests[1::10] = digests[::10]
    with open(path, "w") as file:
        for number, digest in enumerate(digests):
            own = {"source": f"/elsewhere/{number}.mp4", "head_digest": digest, "stream_digest": digest}
            file.write(json.dumps(row | own) + "\n")
    started, grouper = time.process_time(), Grouper()
    for number, digest in enumerate(digests):
        grouper.add(digest, ListedClip(f"/elsewhere/{number}.mp4", None, 0.0, None))
    assert len(list(grouper.groups())) == 100_000
    grouping, before = time.process_time() - started, sum(os.times()[2:4])
    assert len(sureframe_command("report", folder, "--json")["duplicates"]) == 100_000
    rows = [("Grouping", grouping), ("All of `report --json`", sum(os.times()[2:4]) - before)]
    show(["A million results, in 100,000 groups", "CPU seconds"], rows)


if __name__ == "__main__":
    print(f"{hardware()}\n")
    with tempfile.TemporaryDirectory() as temporary:
        if "--million" in sys.argv:
            million(Path(temporary))
        else:
            audit(Path(sys.argv[1] if sys.argv[1:] else temporary).absolute())
