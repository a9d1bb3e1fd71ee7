"""Every row of a scraped set of shards is served, failed with a reason, or counted as skipped, by every tool."""

import gzip
import json
from collections import Counter

import pytest
from commands import command

import sureframe

import numbered
from truth import shown, write, write_tar

GOOD_IDS = [0, 1, 2, 3, 4, 5]
# Three downloads that left only their sidecars, one web page, and one shard that stands for its unknown rows.
ROWS = {"ok": 6, "degraded": 0, "quarantined": 1, "unreachable": 4, "failed": 0}


def sample(number, video):
    """As video2dataset writes one."""
    facts = {
        "url": f"https://example.org/{number}.mp4",
        "key": f"{number:08}",
        "status": "failed_to_download" if video is None else "success",
        "error_message": "HTTP Error 403" if video is None else None,
    }
    members = {"mp4": video, "txt": f"clip {number}".encode(), "json": json.dumps(facts).encode()}
    return {f"{number:08}.{kind}": data for kind, data in members.items() if data is not None}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    good = [sample(number, numbered.encode(frames=4, size=(48, 64), clip=number)) for number in GOOD_IDS]
    write_tar(folder / "00000.tar", sample(10, None) | good[0] | good[1] | {"README.md": b"Scraped."})
    write_tar(folder / "00001.tar", good[2] | sample(11, None) | good[3] | sample(12, b"<html>"))
    write(folder / "00001.tar", gzip.compress((folder / "00001.tar").read_bytes()))
    write_tar(folder / "00003.tar", good[4] | good[5] | sample(13, None))
    return f"{folder}/{{00000..00003}}.tar"


def served(source, **options):
    """Each row's id and caption, as an evaluation gets them."""
    with sureframe.VideoDataset(source, 2, size=(48, 64), columns=["txt"], **options) as dataset:
        found = []
        for batch in sureframe.VideoLoader(dataset, 4):
            for ok, frames, caption in zip(batch.ok, batch.frames, batch.columns["txt"], strict=True):
                found.append((shown(frames)[0][1], caption) if ok else None)
        return found


CAPTIONED = [(number, f"clip {number}") for number in GOOD_IDS]


def test_a_scan_and_its_report_account_for_every_row(shards, tmp_path):
    printed = command("scan", shards, "--quarantine", tmp_path).stdout
    flags = ["--html", tmp_path / "report.html", "--clean-manifest", tmp_path / "clean.csv"]
    reported = command("report", tmp_path, *flags)
    for text in (printed, reported.stdout, (tmp_path / "report.html").read_text()):
        assert "11 rows: 6 ok, 1 quarantined, 4 unreachable." in text
        assert "1 skipped" in text
    assert "6 rows kept, 5 dropped" in reported.stderr
    assert served(tmp_path / "clean.csv", isolate=False) == CAPTIONED
    for flags in ([], ["--input", shards]):
        summary = json.loads(command("report", tmp_path, "--json", *flags).stdout)
        assert (summary["counts"], summary["rows"]) == (ROWS, ROWS | {"lapsed": 0})
        assert (summary["reasons"], sum(summary["skipped"].values())) == ({"missing": 4, "not_video": 1}, 1)
    parts = [sureframe.scan(shards, tmp_path, shard=(part, 3), isolate=False) for part in range(3)]
    assert sum((Counter(part.rows) for part in parts), Counter()) == Counter(ROWS)
    assert sum(sum(part.skipped.values()) for part in parts) == 1


def test_training_gets_only_real_clips_and_evaluation_marks_the_rest(shards):
    with sureframe.VideoDataset(shards, 2, size=(48, 64), columns=["txt"]) as dataset:
        assert len(dataset) == sum(ROWS.values())
        trained = []
        for batch in sureframe.VideoLoader(dataset, 4, shuffle=True):
            assert batch.ok.all()
            trained += zip(
                [shown(frames)[0][1] for frames in batch.frames], batch.columns["txt"], strict=True
            )
    assert set(trained) == set(CAPTIONED)
    evaluated = served(shards, isolate=False)
    assert (list(filter(None, evaluated)), len(evaluated)) == (CAPTIONED, sum(ROWS.values()))


def test_prepare_accounts_for_every_row(shards, tmp_path):
    result = sureframe.prepare(shards, tmp_path)
    assert (result.rows, sum(result.skipped.values())) == (ROWS, 1)
    assert served(tmp_path / "manifest.csv", isolate=False) == CAPTIONED


def test_bad_lines_and_rows_that_share_a_file_are_counted_as_rows(tmp_path):
    write(tmp_path / "data" / "a.mp4", numbered.encode(frames=4, size=(48, 64)))
    lines = b"path,label,start\na.mp4,cat,0\na.mp4,cat,0.04\na.mp4,cat,soon\nabsent.mp4,dog,0\n"
    manifest = write(tmp_path / "data" / "m.csv", lines)
    scanned = sureframe.scan(manifest, tmp_path / "q", isolate=False)
    prepared = sureframe.prepare(manifest, tmp_path / "out", isolate=False)
    for result in (scanned, prepared):
        assert (result.counts["ok"], result.rows["ok"], result.rows["unreachable"]) == (1, 2, 2)
        assert result.reasons == {"bad_row": 1, "missing": 1}
    reported = command("report", tmp_path / "q", "--clean-manifest", tmp_path / "data" / "clean.csv")
    assert "no row is left of 1 of the classes (dog)" in reported.stderr
    assert (tmp_path / "data" / "clean.csv").read_bytes() == b"".join(lines.splitlines(keepends=True)[:3])


def tiny(number):
    return numbered.encode(frames=3, size=(48, 64), clip=number)


def labels_of(source):
    with sureframe.VideoDataset(source, 1, crop=8, isolate=False) as dataset:
        return dataset.labels.tolist()


def test_a_prepared_folder_has_its_inputs_labels_and_not_the_names_of_shards(tmp_path):
    (tmp_path / "in").mkdir()
    for number, label in enumerate((b"7", b"3")):
        write_tar(tmp_path / f"in/train-{number}.tar", {"a.mp4": tiny(number), "a.cls": label})
    sureframe.prepare(tmp_path / "in", tmp_path / "out", isolate=False)
    assert labels_of(tmp_path / "out") == [7, 3]


def test_class_folders_that_are_numbers_keep_their_ids_in_a_new_manifest(tmp_path):
    for number, name in enumerate(("10", "20")):
        write(tmp_path / "in" / name / "a.mp4", tiny(number))
    sureframe.prepare(tmp_path / "in", tmp_path / "out", isolate=False)
    assert [labels_of(tmp_path / name) for name in ("in", "out", "out/manifest.csv")] == [[0, 1]] * 3


def test_a_sidecars_credentials_reach_no_clean_manifest(tmp_path):
    sidecar = json.dumps({"url": "https://user:hunter2@example.com/a.mp4"}).encode()
    write_tar(tmp_path / "s.tar", {"a.mp4": tiny(0), "a.json": sidecar})
    sureframe.scan(tmp_path / "s.tar", tmp_path / "q", isolate=False, index_cache=False)
    command("report", tmp_path / "q", "--clean-manifest", tmp_path / "clean.csv")
    text = (tmp_path / "clean.csv").read_text()
    assert "example.com/a.mp4" in text
    assert "hunter2" not in text
