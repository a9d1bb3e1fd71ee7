"""The command line, run as a user runs it."""

import contextlib
import gzip
import json
import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import structlog

import sureframe
from sureframe.backends import PyAV
from sureframe.cli.app import main
from sureframe.options.groups import WorkerGroup

import kinds
import truth
from truth import (
    BROKEN,
    DEGRADED,
    GOOD,
    REPO,
    VIDEOS,
    needs_dali,
    needs_no_gpu,
    numbers,
    rgb,
    sequential,
    shown,
    write,
    write_tar,
)

H264 = GOOD / "h264.mp4"


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs the command in this process, which saves starting one and its workers."""

    def run(*arguments, expect=0, cwd="."):
        monkeypatch.setattr(sys, "argv", ["sureframe", *map(str, arguments)])
        with contextlib.chdir(cwd), pytest.raises(SystemExit) as ending:
            main()
        written = capsys.readouterr()
        assert (ending.value.code or 0) == expect, written
        return SimpleNamespace(stdout=written.out, stderr=written.err)

    monkeypatch.setitem(WorkerGroup.__init__.__kwdefaults__, "isolate", False)
    yield run
    structlog.reset_defaults()


def test_sample_goes_through_good_and_broken_files(tmp_path):
    done = truth.cli(
        "sample",
        VIDEOS,
        "-n",
        4,
        "--size",
        "72x128",
        "--out",
        tmp_path / "out",
        "--quarantine",
        tmp_path / "q",
    )
    ids = set()
    for path in (tmp_path / "out").glob("*.npz"):
        with np.load(path) as saved:
            assert (saved["frames"].shape, sorted(saved)) == (
                (4, 3, 72, 128),
                ["frames", "indices", "mask", "timestamps"],
            )
            ids.add(shown(saved["frames"])[0][1])
    assert ids == set(map(kinds.clip_id, [*kinds.GOOD, *kinds.DEGRADED]))
    assert re.search(r"quarantined +not_video +5", done.stdout)
    assert re.search(r"decoded +pyav +\d+", done.stdout)
    assert ("files/s" in done.stderr, len(sureframe.Quarantine(tmp_path / "q").entries())) == (
        True,
        len(kinds.BROKEN),
    )


def test_the_summary_counts_each_file_once(cli, tmp_path):
    done = cli("sample", H264, DEGRADED, BROKEN, "--size", 32, "--out", tmp_path)
    *rows, total = map(int, re.findall(r"(?m)^\w+ +\w* +(\d+)(?:  |$)", done.stdout))
    assert sum(rows) == total == 1 + len(kinds.DEGRADED) + len(kinds.BROKEN)
    assert "Wrote 6 of 16" in done.stdout
    assert "1 whole and 5 degraded. 10 gave no frames." in done.stdout


@needs_no_gpu
def test_a_machine_with_no_gpu_is_told_so_once_and_only_if_one_was_asked_for(cli, tmp_path):
    def notes(*flags):
        lines = cli("sample", H264, "--out", tmp_path, *flags).stderr.splitlines()
        return [line for line in lines if "files/s" not in line]

    assert notes() == []
    assert notes("--backends", "dali,nvdec,pyav") == [
        "This machine has no NVIDIA GPU driver, so GPU decoding is off."
    ]


class Unstarted(PyAV):
    """No other test uses it, so it has passed no self-test."""

    name = "unstarted"
    accelerated = True


def test_listed_backends_are_waited_for_unless_the_schedule_is_fastest(cli, tmp_path):
    backends = ["--backends", "own_backends:AcceleratedCounting,pyav", "--gpu-sessions", 1]
    waited = truth.cli("sample", H264, "--out", tmp_path, "--json", *backends, cwd=REPO / "tests" / "support")
    assert json.loads(waited.stdout)["backends"] == {"counting": 1}
    backends[1] = f"{__name__}:Unstarted,pyav"
    fastest = cli("sample", H264, "--out", tmp_path, "--json", *backends, "--schedule", "fastest")
    assert json.loads(fastest.stdout)["backends"] == {"pyav": 1}


def test_inputs_with_the_same_name_dont_overwrite_each_other_even_across_runs(cli, tmp_path):
    names = ["h264.mp4", "hevc.mp4", "av1.mp4"]
    paths = [write(tmp_path / name / "clip.mp4", GOOD / name) for name in names]
    for inputs in (paths[:1], paths[1:2], paths, paths[:1]):
        cli("sample", *inputs, "--out", tmp_path / "out")
    ids = sorted(shown(np.load(path)["frames"])[0][1] for path in (tmp_path / "out").glob("*.npz"))
    assert ids == sorted(map(kinds.clip_id, names))


def test_a_contact_sheet_shows_the_frames_and_marks_masked_ones(cli, tmp_path):
    done = cli("sample", DEGRADED / "damaged_frame.mp4", "--format", "sheet", "--out", tmp_path, "--json")
    (file,) = json.loads(done.stdout)["files"]
    sheet = rgb(next(sequential(file["output"])))
    cells = [sheet[146 * row :, 258 * column :][:144, :256] for row in range(2) for column in range(4)]
    assert numbers(cells[:4] + cells[6:]) == [0, 5, 11, 16, 33, 39]
    assert [tuple(cell[0, 100]) == (230, 40, 40) for cell in cells] == [False] * 4 + [True] * 2 + [False] * 2


@pytest.mark.parametrize(
    ("arguments", "code", "says"),
    [
        ([H264, BROKEN], 0, ""),
        ([H264, BROKEN, "--strict"], 1, ""),
        ([BROKEN], 1, ""),
        (["absent.mp4"], 1, ""),
        ([H264, "--size", "big"], 2, "'big'"),
        ([H264, "--crop", "0"], 2, "crop=0"),
        ([H264, "--out", H264], 2, "can't write"),
        pytest.param([H264, "--backends", "nvdec"], 2, "no NVIDIA driver", marks=needs_no_gpu),
    ],
)
def test_exit_codes(cli, tmp_path, arguments, code, says):
    done = cli("sample", "--out", tmp_path, *arguments, expect=code)
    assert (says in done.stderr, "Traceback" in done.stderr) == (True, False)


def test_probe(cli):
    assert "25 frames, header says 40" in cli("probe", DEGRADED / "cut_off_h264.mp4").stdout
    found = json.loads(cli("probe", GOOD / "h264_rotated_90.mov", "--json").stdout)
    assert (found["num_frames"], found["width"], found["rotation"]) == (12, 256, 90)
    assert [
        row["reason"] for row in json.loads(cli("probe", H264, BROKEN / "empty.mp4", "--json").stdout)
    ] == [None, "empty"]
    assert "Git LFS" in cli("probe", BROKEN / "lfs_pointer.mp4", expect=1).stdout


def test_sample_and_probe_account_for_each_row_of_any_dataset(cli, tmp_path):
    for split in ("train", "val"):
        write(tmp_path / "splits" / split / "cat" / f"{split}.mp4", H264)
    shard = write_tar(tmp_path / "s.tar", {"a.mp4": H264.read_bytes(), "a.cls": b"1", "lost.json": b"{}"})
    compressed = write(tmp_path / "s.tar.gz", gzip.compress(shard.read_bytes()))
    inputs = tmp_path / "splits", compressed
    probed = json.loads(cli("probe", *inputs, "--json").stdout)
    sampled = json.loads(cli("sample", *inputs, "--out", tmp_path / "out", "--json").stdout)["files"]
    for rows in (probed, sampled):
        assert [row["status"] == "ok" for row in rows] == [True, True, True, False]
        assert "lost" in rows[-1]["source"] + rows[-1]["message"]


def test_quarantine_list_retry_and_release(cli, tmp_path):
    data, folder = tmp_path / "data", tmp_path / "q"
    for name in ("a.mp4", "b.mp4", "mended.mp4"):
        write(data / name, b"")

    def listed():
        return [
            row["source"].rpartition("/")[2]
            for row in json.loads(cli("quarantine", "list", folder, "--json").stdout)
        ]

    scanned = cli("scan", data, "--quarantine", folder, "--json", expect=1)
    assert json.loads(scanned.stdout)["examined"] == 3
    assert listed() == ["a.mp4", "b.mp4", "mended.mp4"]
    write(data / "mended.mp4", H264)
    assert json.loads(cli("quarantine", "retry", folder, "--json").stdout)["counts"]["ok"] == 1
    cli("quarantine", "release", folder, "a.mp4", cwd=data)
    assert listed() == ["b.mp4"]
    assert "no verdict" in cli("quarantine", "release", folder, "other.mp4", expect=2).stderr
    assert "no such quarantine folder" in cli("quarantine", "list", tmp_path / "typo", expect=2).stderr


def test_prepare(cli, tmp_path):
    done = cli("prepare", H264, "--out", tmp_path, "--size", 72, "--fps", "30000/1001", "--json")
    assert json.loads(done.stdout)["counts"]["ok"] == 1
    assert sureframe.probe(tmp_path / "h264.mp4").fps == 30000 / 1001


@needs_dali
@needs_no_gpu
def test_doctor_gives_each_backends_state_by_codec_and_times_files(cli):
    found = json.loads(truth.cli("doctor", GOOD / "vp9.webm", H264, "--json").stdout)
    assert all(state["ok"] for state in found["backends"]["pyav"].values())
    assert {codec for codec, state in found["backends"]["dali-cpu"].items() if state["ok"]} == {
        "vp8",
        "vp9",
        "mjpeg",
    }
    assert found["timings"][0]["milliseconds"]["dali-cpu"] > 0
    assert found["timings"][1]["milliseconds"]["dali-cpu"] == "unsupported_codec"
    assert re.search(
        r"h264 +no_gpu +ok(?s:.*)install the NVIDIA driver",
        cli("doctor", "--backends", "nvdec,pyav").stdout,
    )
