"""Tests the report in the terminal, as JSON and CSV, and as a clean manifest."""

import csv
import io
import json
import os
import sys

import pytest
from commands import command

import sureframe
from sureframe.audit.report.advice import command_for
from sureframe.audit.report.clean_manifest import write_clean_manifest
from sureframe.audit.report.findings import Findings

from truth import DEGRADED, GOOD, class_folders, run, write


@pytest.fixture(scope="module")
def scanned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scanned")
    class_folders(folder, 8, bad={0, 1})
    write(folder / "dog" / "cut.mp4", DEGRADED / "cut_off_h264.mp4")
    write(folder / "=cmd|calc" / "[bold]\x1b[31m\n.mp4", b"")
    (folder / "dog" / "gone.mp4").symlink_to("nowhere")
    sureframe.scan(folder, folder / "q")
    return folder / "q"


def test_the_terminal_report_says_what_to_do(scanned):
    printed = command("report", scanned).stdout
    assert "not_video" in printed
    assert "Download them again" in printed
    assert "40% (2 of 5)" in printed
    command("report", scanned, "--strict", expect=1)


def test_json_has_all_four_counts_and_losses_by_class(scanned, tmp_path):
    summary = json.loads(command("report", scanned, "--json").stdout)
    assert summary["counts"] == {"ok": 8, "degraded": 1, "quarantined": 3, "unreachable": 1, "failed": 0}
    assert [(found["label"], found["lost"]) for found in summary["classes"]] == [
        ("=cmd|calc", 1),
        ("cat", 2),
        ("dog", 1),
    ]
    assert set(json.loads(command("report", tmp_path, "--json").stdout)["counts"].values()) == {0}


def test_csv_has_one_row_a_file_and_no_formula(scanned):
    printed = command("report", scanned, "--csv").stdout
    rows = list(csv.DictReader(io.StringIO(printed)))
    assert len(rows) == 13
    assert printed.count("\n") == 14
    assert rows[0]["label"] == "'=cmd|calc"
    assert "\x1b" not in printed + command("quarantine", "list", scanned).stdout


@pytest.mark.parametrize("name", ["it's $(touch x) `id`.mp4", "new\nline\udcff.mp4"])
def test_the_command_for_a_file_reproduces_its_fault(tmp_path, name):
    write(tmp_path / "data" / name, GOOD / "h264.mp4")
    sureframe.scan(tmp_path / "data", tmp_path / "q", max_frames=5, isolate=False)
    (row,) = Findings(tmp_path / "q")
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    done = run(["bash", "-c", command_for(row)], 1, cwd=tmp_path, env={**os.environ, "PATH": path})
    assert "too_large" in done.stdout
    assert not (tmp_path / "x").exists()


@pytest.mark.parametrize(
    ("before", "bad", "after", "codec"),
    [
        (
            "Title\r\npath;label;note\r\ngood.mp4;é;x\r\n\r\n",
            'bad.mp4;b;"two\r\nlines"\r\n',
            "cut.mp4;c;",
            "utf-16",
        ),
        ("path,label\n", "bad.mp4,é\nabsent.mp4,b\n", "good.mp4,é\n", "cp1252"),
        ("good.mp4 0\n", "bad.mp4 1\n", "# the end\n", "utf-8-sig"),
        ("", "bad.mp4 1\n", "good.mp4 0\n", "utf-8-sig"),
        ("\ufeff", "bad.mp4 😀\n", "good.mp4 é\n", "utf-16-be"),
        ("\ufeffgood.mp4 é\r", "bad.mp4 b\r", "cut.mp4 c", "utf-32-be"),
        ("good.mp4 é\n", "bad.mp4 b\n", "", "utf-16-le"),
        ('{"video":  "good.mp4"}\n', '{"video": "bad.mp4"}', "", "utf-8"),
    ],
)
def test_a_clean_manifest_is_the_input_less_its_bad_rows(tmp_path, before, bad, after, codec):
    for name, data in {
        "good.mp4": GOOD / "h264.mp4",
        "cut.mp4": DEGRADED / "cut_off_h264.mp4",
        "bad.mp4": b"",
    }.items():
        write(tmp_path / name, data)
    manifest = write(tmp_path / "m.txt", (before + bad + after).encode(codec))
    sureframe.scan(manifest, tmp_path / "q", isolate=False)
    write_clean_manifest(Findings(tmp_path / "q"), tmp_path / "clean.txt")
    assert (tmp_path / "clean.txt").read_bytes() == (before + after).encode(codec)
    with pytest.raises(ValueError, match="is the input"):
        write_clean_manifest(Findings(tmp_path / "q"), manifest)


def test_a_report_works_on_what_training_left(tmp_path):
    data = class_folders(tmp_path / "data", 4, bad={1})
    with sureframe.VideoDataset(data, 1, crop=8, quarantine=tmp_path / "q") as dataset:
        list(sureframe.VideoLoader(dataset, 5))
    assert json.loads(command("report", tmp_path / "q", "--json").stdout)["reasons"] == {"not_video": 1}
    with pytest.raises(ValueError, match="--input"):
        command("report", tmp_path / "q", "--clean-manifest", tmp_path / "clean.csv")
    done = command(
        "report", tmp_path / "q", "--input", data, "--json", "--clean-manifest", tmp_path / "clean.csv"
    )
    assert json.loads(done.stdout)["counts"]["ok"] == 4
    assert sureframe.VideoDataset(tmp_path / "clean.csv", 1, crop=8).labels.tolist() == [0, 0, 1, 1]
