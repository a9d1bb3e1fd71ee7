"""Real local Ray gives the same results as the local engine, even with a worker killed."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import scenes

import sureframe
from sureframe.audit.report.findings import Findings

import numbered
from truth import REPO, class_folders, on_loopback, run, write


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ray")
    class_folders(folder / "data", 37, bad={1, 20, 39})
    # The MP4 is indexed from its sample table, so it is hashed on a second visit.
    long = numbered.encode(
        frames=3000, size=(16, 16), picture=lambda n: np.full((16, 16, 3), n % 251, np.uint8)
    )
    write(folder / "data" / "dog" / "long.mp4", long)
    write(folder / "data" / "dog" / "long.mkv", numbered.remux(long, "matroska"))
    # A trimmed copy is known only by a second look.
    write(folder / "data" / "dog" / "scene.mp4", scenes.video(0))
    write(folder / "data" / "dog" / "scene_trimmed.mp4", scenes.copy(0, "trimmed_end"))
    command = on_loopback([sys.executable, Path(__file__).parents[1] / "support" / "ray_job.py", folder])
    run(command, env={**os.environ, "PYTHONPATH": f"{REPO}/src:{REPO}/fixtures"})
    return folder, json.loads((folder / "results.json").read_text())


def test_a_scan_survives_a_killed_worker_and_equals_the_local_one(job):
    folder, results = job
    local = sureframe.scan(folder / "data", folder / "local_scan")
    assert (results["killed"], results["scan"]["counts"], results["scan"]["examined"]) == (
        True,
        local.counts,
        44,
    )
    on_ray, here = (
        [row.to_record() | {"time": 0} for row in Findings(folder / name)]
        for name in ("ray_scan", "local_scan")
    )
    assert on_ray == here
    groups = Findings(folder / "ray_scan").summary()["duplicates"]
    assert [[Path(source).name for source in group] for group in groups] == [["long.mkv", "long.mp4"]]
    near = sureframe.report(folder / "ray_scan").summary["near_duplicates"]
    assert ["scene.mp4", "scene_trimmed.mp4"] in [[Path(source).name for source in group] for group in near]
    assert len(sureframe.Quarantine(folder / "ray_scan").entries()) == 3


def test_a_file_whose_worker_keeps_dying_fails_alone_and_is_not_blamed(job):
    folder, results = job
    assert (results["fatal"]["counts"]["ok"], results["fatal"]["reasons"]) == (1, {"worker_failed": 1})
    assert (results["fatal"]["counts"]["failed"], sureframe.Quarantine(folder / "fatal_scan").entries()) == (
        1,
        [],
    )


def test_prepare_writes_the_same_files(job):
    folder, results = job
    local = sureframe.prepare(folder / "data" / "cat", folder / "local_out", size=32)
    on_ray, here = (
        {p.name: p.read_bytes() for p in (folder / name).glob("[!.]*")} for name in ("ray_out", "local_out")
    )
    assert (results["prepare"]["counts"], len(on_ray)) == (local.counts, 20)
    assert on_ray == here


def test_frame_sampler_in_map_batches(job):
    assert job[1]["sampled"] == {f"{n:03}": "not_video" if n == 1 else [[0, n], [19, n]] for n in range(4)}


def test_the_command_starts_ray_itself_and_keeps_stdout_for_results(tmp_path):
    data = class_folders(tmp_path / "data", 2, bad={0})
    command = [
        sys.executable,
        "-m",
        "sureframe",
        "scan",
        data,
        "--quarantine",
        tmp_path / "q",
        "--engine",
        "ray",
        "--json",
    ]
    assert json.loads(run(on_loopback(command)).stdout)["reasons"] == {"not_video": 1}
