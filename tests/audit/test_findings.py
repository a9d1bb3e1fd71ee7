"""Duplicates, blank clips and rows out of range, and verdicts that have lapsed."""

import csv
import functools
import io
import json
import os
import shutil
from contextlib import closing

import av
import numpy as np
import pyarrow.parquet
import pytest
from commands import command

import sureframe
from sureframe.audit.report.clean_manifest import write_clean_manifest
from sureframe.audit.report.findings import Findings
from sureframe.audit.scan import examine_file
from sureframe.ledger.content_hash import has_hash
from sureframe.manifests.manifest import Manifest
from sureframe.manifests.rows import ManifestOptions
from sureframe.storage.retry import RetryPolicy
from sureframe.storage.sources import resolve

import numbered
from servers import Server
from truth import DEGRADED, GOOD, REAL, needs_real_files, sequential, write, write_tar

SMALL = (48, 64)
BLANKS = ("black", "frozen", "mostly_black", "mostly_frozen")
NO_FLAGS = dict.fromkeys((*BLANKS, "out_of_range", "hdr", "interlaced"), 0)


@functools.cache  # x264 may give other bytes each time.
def small(clip=0, frames=20, **options):
    return numbered.encode(frames=frames, size=SMALL, clip=clip, **options)


@functools.cache
def flat(level):
    return small(picture=lambda _: np.full((*SMALL, 3), level, np.uint8))


def dataset(folder, files):
    for name, data in files.items():
        write(folder / name, data)
    return folder


def scan(source, folder, **options):
    return sureframe.scan(source, folder, **{"isolate": False, "index_cache": False, **options})


def summary(folder, source=None):
    with closing(Findings(folder, source and Manifest(source, ManifestOptions()))) as findings:
        return findings.summary()


def names(sources):
    return [os.path.basename(source) for source in sources]


def groups(folder):
    return list(map(names, summary(folder)["duplicates"]))


def cleaned(folder, *drop, unchecked="refuse"):
    with closing(Findings(folder)) as findings:
        write_clean_manifest(findings, str(folder / "clean.csv"), drop, unchecked)
    return list(csv.DictReader(io.StringIO((folder / "clean.csv").read_text())))


@pytest.fixture(params=["at once", "on a second visit"])
def either_way(request, monkeypatch):
    if request.param != "at once":
        monkeypatch.setattr(examine_file, "_is_cheap_to_hash", lambda *_: False)


def test_a_stream_is_grouped_in_every_container(tmp_path, either_way):
    containers = {
        "h264.mp4": ["mp4", "matroska", "mpegts", "flv", "h264"],
        "h264_mid_gop.ts": ["mpegts"],
        "hevc.ts": ["mp4", "matroska"],
        "av1.mp4": ["matroska", "ivf"],
        "vp9.webm": ["mp4", "ivf"],
        "mpeg2.ts": ["matroska", "vob"],
        "mpeg4.avi": ["matroska", "mp4"],
    }
    expected = []
    for number, (name, kinds) in enumerate(containers.items()):
        data = (GOOD / name).read_bytes()
        copies = {f"{number}-{kind}.mp4": numbered.remux(data, kind) for kind in kinds}
        expected.append(sorted(copies | {f"{number}.mp4": data}))
        dataset(tmp_path / "data", copies | {f"{number}.mp4": data})
    cut = DEGRADED / "cut_off_h264.mp4"
    dataset(tmp_path / "data", {"x.mp4": cut, "y.mp4": cut, "bad1.mp4": b"<html>", "bad2.mp4": b"<html>"})
    scan(tmp_path / "data", tmp_path / "q")
    assert groups(tmp_path / "q") == [*expected, ["x.mp4", "y.mp4"]]
    assert len(sureframe.Quarantine(tmp_path / "q").entries()) == 2


def test_videos_that_differ_in_one_frame_or_in_length_are_not_grouped(tmp_path, either_way):
    def with_odd_frame(odd):
        return small(frames=60, gop=5, picture=lambda n: numbered.draw(n, 9 * (n == odd), SMALL))

    files = {f"{odd}.mp4": with_odd_frame(odd) for odd in (None, 12, 13, 58)}
    files["shorter.mp4"] = numbered.remux(files["None.mp4"], "mp4", lambda _, ordinal: ordinal < 55 or False)

    def hide_two_frames(packet, _):
        shift = round(0.08 / packet.time_base)
        packet.pts, packet.dts = packet.pts - shift, packet.dts - shift

    files["edited.mp4"] = numbered.remux(files["None.mp4"], "mp4", hide_two_frames)
    assert len(list(sequential(files["edited.mp4"]))) == 58
    scan(dataset(tmp_path / "data", files), tmp_path / "q")
    assert (groups(tmp_path / "q"), summary(tmp_path / "q")["needs_scan"]) == ([], {})


def test_a_long_mp4_that_is_read_by_its_sample_table_is_grouped_with_its_matroska_copy(tmp_path):
    data = numbered.encode(
        frames=3000, size=(16, 16), picture=lambda n: np.full((16, 16, 3), n % 251, np.uint8)
    )
    scan(
        dataset(tmp_path / "data", {"a.mp4": data, "b.mkv": numbered.remux(data, "matroska")}), tmp_path / "q"
    )
    assert [row.video.numbering for row in Findings(tmp_path / "q")] == ["table", "scan"]
    assert groups(tmp_path / "q") == [["a.mp4", "b.mkv"]]


def test_rebase_knows_a_file_by_the_hash_in_its_row(tmp_path):
    path = write(tmp_path / "a.mp4", small() + b"\0\x20\0\x08free" + os.urandom(2 << 20))
    scan(path, tmp_path / "q", depth="full")
    (row,) = Findings(tmp_path / "q")
    assert has_hash(resolve(path, RetryPolicy()), row.version.size, row.content_hash)


def test_shards_find_each_others_duplicates(tmp_path, either_way):
    data = dataset(tmp_path / "data", {f"{n}.mp4": small(n % 3) for n in range(9)})
    assert sum(scan(data, tmp_path / "q", shard=(part, 4)).examined for part in range(4)) == 9
    assert groups(tmp_path / "q") == [[f"{n}.mp4" for n in range(first, 9, 3)] for first in range(3)]


def test_a_scan_that_is_killed_before_it_has_hashed_its_suspects_says_so_and_resumes(tmp_path, monkeypatch):
    data = dataset(tmp_path / "data", {"a.mp4": small(), "b.mp4": small()})
    monkeypatch.setattr(examine_file, "_is_cheap_to_hash", lambda *_: False)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("sureframe.audit.scan.job._Scan.hash_suspects", lambda *_: 1 / 0)
        scan(data, tmp_path / "q")
    found = summary(tmp_path / "q")
    assert (found["duplicates"], found["needs_scan"]) == (None, {"duplicates": 2, "near_duplicates": 2})
    assert (scan(data, tmp_path / "q").examined, groups(tmp_path / "q")) == (0, [["a.mp4", "b.mp4"]])


ROWS = """path,label,start,end,caption
z.mp4,cat,,,first
a.mkv,dog,0,0.8,the same stream
long.mp4,cat,0,1,one span
long.mp4,dog,1,2,another
long.mp4,cat,0,1,the first again
long.mp4,cat,1.9,7,cut short
long.mp4,cat,2,3,starts at the end
black.mp4,cat,,,
frozen.mp4,cat,,,
hdr.mp4,cat,,,
interlaced.ts,cat,,,
bad.mp4,cat,9,10,
"""


@pytest.fixture(scope="module")
def audited(tmp_path_factory):
    files = {"z.mp4": small(), "a.mkv": numbered.remux(small(), "matroska"), "long.mp4": small(1, 50)}
    files |= {"black.mp4": flat(0), "frozen.mp4": small(picture=lambda _: numbered.draw(5, 2, SMALL))}
    files |= {"hdr.mp4": GOOD / "hevc_hdr.mp4", "interlaced.ts": GOOD / "h264_interlaced.ts", "bad.mp4": b""}
    folder = dataset(tmp_path_factory.mktemp("audited"), files | {"m.csv": ROWS.encode()})
    return folder, command("scan", folder / "m.csv", "--quarantine", folder / "q").stdout


def test_findings_are_in_the_json_and_the_terminal_and_quarantine_nothing(audited):
    folder, printed = audited
    found = json.loads(command("report", folder / "q", "--json").stdout)
    assert list(map(names, found["duplicates"])) == [["z.mp4", "a.mkv"], ["long.mp4", "long.mp4"]]
    assert [conflict["labels"] for conflict in found["label_conflicts"]] == [["cat", "dog"]]
    assert found["flags"] == dict.fromkeys(NO_FLAGS, 1) | {"mostly_black": 0, "mostly_frozen": 0}
    assert found["rows_cut_short"] == 1
    assert names(entry.source for entry in sureframe.Quarantine(folder / "q").entries(None)) == ["bad.mp4"]
    for words in ("2 groups", "Labels disagree", "a.mkv (dog)", "tone-mapped", "deinterlace=True"):
        assert words in printed


def test_drop_leaves_out_what_it_names_and_no_more(audited):
    folder, lines = audited[0], ROWS.splitlines(keepends=True)
    assert len(cleaned(folder / "q")) == 11
    assert len(cleaned(folder / "q", "frozen")) == 10
    drop = ["--drop", "duplicates,black,frozen", "--drop", "out_of_range,hdr,interlaced"]
    command("report", folder / "q", "--clean-manifest", folder / "clean.csv", *drop)
    assert (folder / "clean.csv").read_text() == "".join(lines[n] for n in (0, 1, 3, 4, 5, 6))
    refused = command(
        "report", folder / "q", "--clean-manifest", folder / "no.csv", "--drop", "blak", expect=2
    )
    assert ("'blak'" in refused.stderr, (folder / "no.csv").exists()) == (True, False)


@pytest.mark.parametrize("name", ["h264.mp4", "h264_variable_rate.mp4", "vp9.webm"])
def test_a_row_is_out_of_range_exactly_when_sampling_it_fails(tmp_path, name):
    end = sureframe.probe(GOOD / name).duration
    rows = [
        {"path": GOOD / name, "start": round(end + step, 7)} for step in (-0.1, -0.002, -1e-7, 0, 0.002, 9)
    ]
    scan(rows, tmp_path)
    samples = sureframe.VideoDataset(rows, 1, crop=8, isolate=False)
    failing = [row["start"] for number, row in enumerate(rows) if not samples[number]["ok"]]
    assert [row["start"] for row in summary(tmp_path)["flagged"]["out_of_range"]] == failing
    assert 2 <= len(failing) <= 5


def test_blank_clips_are_told_from_dark_and_nearly_still_ones(tmp_path):
    random, still = np.random.default_rng(0), numbered.draw(5, 2)

    def noisy(picture, spread):
        return lambda _: np.uint8(np.clip(picture + random.normal(0, spread, picture.shape), 0, 255))

    def with_dot(number):
        picture = still.copy()
        picture[100:103, 2 * number : 2 * number + 3] = 255
        return picture

    files = {
        "black.mp4": flat(0),
        "black_16.mp4": flat(16),
        "black_noisy.mp4": numbered.encode(frames=12, picture=noisy(0 * still, 3)),
        "frozen_white.mp4": flat(255),
        "frozen_h264.mp4": numbered.encode(frames=24, picture=lambda _: still, options={"crf": "32"}),
        "frozen_mpeg4.avi": numbered.encode("avi", "mpeg4", 24, picture=lambda _: still),
        "dark.mp4": numbered.encode(frames=12, picture=lambda n: numbered.draw(n) // 20),
        "dot.mp4": numbered.encode(frames=24, picture=with_dot),
        "tripod.mp4": numbered.encode(frames=12, picture=noisy(still, 6), options={"crf": "16"}),
        "fade_in.mp4": small(picture=lambda n: numbered.draw(n, 0, SMALL) * (n > 17)),
        "one_frame.mp4": GOOD / "h264_one_frame.mp4",
    }
    scan(dataset(tmp_path / "data", files), tmp_path / "q")
    for kind in ("black", "frozen"):
        assert names(summary(tmp_path / "q")["flagged"][kind]) == sorted(
            n for n in files if n.startswith(kind)
        )


def scene(size):
    """A still with edges and texture."""
    texture = np.random.default_rng(0).integers(0, 60, (size[0] // 8, size[1] // 8, 1))
    return numbered.draw(5, 2, size) // 4 * 3 + np.uint8(texture.repeat(8, 0).repeat(8, 1))


def test_a_clip_is_blank_only_if_every_frame_shows_it(tmp_path):
    large = scene((720, 1280))
    still = scene((96, 128))

    def with_ball(number):
        picture = large.copy()
        picture[600:606, 5 + 30 * number : 11 + 30 * number] = 255
        return picture

    def brief(rest):
        """The 8 sampled frames of 64 are 9 apart, and miss it."""
        return lambda number: numbered.draw(number, 0, (96, 128)) if 20 <= number < 25 else rest

    def with_spot(number):
        """Its luma is that of the grey around it."""
        picture = np.full((96, 128, 3), 100, np.uint8)
        picture[:8] = 220
        picture[40:48, 40:48] = (220, 40, 100) if number == 22 else 100
        return picture

    files = {
        "ball.mp4": numbered.encode(frames=9, size=(720, 1280), picture=with_ball),
        "brief.mp4": numbered.encode(frames=64, size=(96, 128), picture=brief(still)),
        "brief_in_black.mp4": numbered.encode(frames=64, size=(96, 128), picture=brief(0 * still)),
        "spot.mp4": numbered.encode(frames=64, size=(96, 128), picture=with_spot),
        "still.mp4": numbered.encode(frames=9, gop=4, size=(720, 1280), picture=lambda _: large),
    }
    scan(dataset(tmp_path / "data", files), tmp_path / "q")
    flagged = summary(tmp_path / "q")["flagged"]
    assert (names(flagged["frozen"]), flagged["black"]) == (["still.mp4"], [])


def test_a_clip_is_mostly_blank_if_over_half_of_its_length_is(tmp_path):
    def clip(blank, first, last):
        def picture(number):
            if not first <= number < last:
                return numbered.draw(number, 0, SMALL)
            return numbered.draw(first, 0, SMALL) * (blank == "frozen")

        return small(frames=40, picture=picture)

    stretches = {"start": (0, 23), "middle": (7, 29), "end": (12, 40), "half": (20, 40), "third": (0, 14)}
    files = {
        f"{blank}_{name}.mp4": clip(blank, *stretch)
        for blank in BLANKS[:2]
        for name, stretch in stretches.items()
    }

    def stall(packet, ordinal):
        """The recording stops for three seconds."""
        shift = round(3 / packet.time_base) * (ordinal >= 10)
        packet.pts += shift
        packet.dts += shift

    files["frozen_gap.mp4"] = numbered.remux(small(gop=10), "mp4", stall)
    scan(dataset(tmp_path / "data", files), tmp_path / "q")
    flagged = summary(tmp_path / "q")["flagged"]
    assert {blank: names(flagged[blank]) for blank in BLANKS} == {
        "black": [],
        "frozen": [],
        "mostly_black": ["black_end.mp4", "black_middle.mp4", "black_start.mp4"],
        "mostly_frozen": ["frozen_end.mp4", "frozen_gap.mp4", "frozen_middle.mp4", "frozen_start.mp4"],
    }
    assert len(cleaned(tmp_path / "q", "mostly_black", "mostly_frozen")) == 4


def test_a_flag_that_an_earlier_release_did_not_confirm_drops_no_row_until_a_new_scan(tmp_path):
    data = dataset(tmp_path / "data", {"black.mp4": flat(0), "good.mp4": small()})
    scan(data, tmp_path / "q")
    (path,) = (tmp_path / "q").glob("scan/rows-*")
    path.write_text(path.read_text().replace('"confirmed":true,', ""))
    assert summary(tmp_path / "q")["needs_scan"] == {"black": 1}
    assert len(cleaned(tmp_path / "q", "black", unchecked="keep")) == 2
    assert (scan(data, tmp_path / "q").examined, len(cleaned(tmp_path / "q", "black"))) == (1, 1)


@pytest.mark.slow
@needs_real_files
def test_of_the_real_videos_only_those_that_show_nothing_are_flagged(tmp_path):
    scan(REAL, tmp_path)
    flagged = summary(tmp_path)["flagged"]
    assert (names(flagged["black"]), names(flagged["frozen"])) == (
        ["bunny_edts.mp4"],
        ["decord_unordered.mov"],
    )
    # It shows one plain colour, and then another.
    assert names(flagged["mostly_black"] + flagged["mostly_frozen"]) == [
        "wpt_400x300-red-resize-200x150-green.webm"
    ]
    for (source,) in (flagged["black"], flagged["frozen"]):
        assert (
            np.ptp([frame.to_ndarray(width=64, height=64, format="gray") for frame in sequential(source)]) < 5
        )


def test_a_shallow_scan_finds_duplicates_and_says_that_blanks_need_more(tmp_path):
    data = dataset(tmp_path / "data", {"a.mp4": flat(0), "b.mp4": flat(0)})
    scan(data, tmp_path / "q", depth="index")
    found = summary(tmp_path / "q")
    assert (len(found["duplicates"]), found["flags"]) == (1, NO_FLAGS | dict.fromkeys(BLANKS))
    assert found["needs_scan"] == dict.fromkeys((*BLANKS, "near_duplicates"), 2)


def test_a_clean_parquet_file_keeps_its_types_and_shards_keep_their_sidecars(tmp_path):
    videos = [small(), flat(0), small(), small(1)]
    table = pyarrow.table({"video": videos, "tags": [[1], [], [2], None], "score": np.float16([1, 2, 3, 4])})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", row_group_size=3)
    scan(tmp_path / "a.parquet", tmp_path / "q")
    with closing(Findings(tmp_path / "q")) as findings:
        write_clean_manifest(findings, str(tmp_path / "b.parquet"), ["duplicates", "black"])
        with pytest.raises(ValueError, match="must end in"):
            write_clean_manifest(findings, str(tmp_path / "b.csv"))
    assert pyarrow.parquet.read_table(tmp_path / "b.parquet").equals(table.take([0, 3]))
    members = {
        f"{n}.{kind}": data for n in range(4) for kind, data in (("mp4", videos[n]), ("txt", b"%d" % n))
    }
    scan(write_tar(tmp_path / "s.tar", members), tmp_path / "r")
    assert [row["txt"] for row in cleaned(tmp_path / "r", "duplicates", "black")] == ["0", "3"]


def test_a_copy_that_was_deleted_is_not_the_one_kept(tmp_path):
    data = dataset(tmp_path / "data", dict.fromkeys(["a.mp4", "b.mp4", "c.mp4"], small()))
    scan(write(data / "m.csv", b"path\na.mp4\nb.mp4\nc.mp4\n"), tmp_path / "q")
    (data / "a.mp4").unlink()
    assert names(row["path"] for row in cleaned(tmp_path / "q", "duplicates")) == ["b.mp4"]


def test_nothing_is_held_against_a_file_that_has_changed(tmp_path):
    files = {
        "bad.mp4": b"<html>",
        "still_bad.mp4": b"",
        "black.mp4": flat(0),
        "a.mp4": small(),
        "b.mp4": small(),
    }
    manifest = write(tmp_path / "m.csv", "\n".join(["path", *files, "absent.mp4"]).encode())
    scan(dataset(tmp_path, files) / manifest, tmp_path / "q")
    dataset(
        tmp_path,
        {name: small(n + 1) for n, name in enumerate(["bad.mp4", "black.mp4", "b.mp4", "absent.mp4"])},
    )
    for name in ("still_bad.mp4", "a.mp4"):
        (tmp_path / name).chmod(0o600)  # This changes the ctime alone.
    found = summary(tmp_path / "q")
    assert (found["counts"], found["lapsed"]) == (
        {"ok": 1, "degraded": 0, "quarantined": 1, "unreachable": 0, "failed": 0},
        4,
    )
    kept = names(row["path"] for row in cleaned(tmp_path / "q", "duplicates", "black", unchecked="keep"))
    assert kept == ["bad.mp4", "black.mp4", "a.mp4", "b.mp4", "absent.mp4"]


def test_a_training_runs_verdict_lapses_too_and_input_counts_each_file_once(tmp_path):
    data = dataset(tmp_path / "data", {"a.mp4": b"", "b.mp4": b"", "c.mp4": small()})
    sureframe.Decoder(quarantine=tmp_path / "q", isolate=False, crop=8).sample_batch(list(data.iterdir()), 1)
    write(data / "a.mp4", small())
    assert (summary(tmp_path / "q")["counts"]["quarantined"], summary(tmp_path / "q")["duplicates"]) == (
        1,
        None,
    )
    assert summary(tmp_path / "q", data)["counts"] == {
        "ok": 2,
        "degraded": 0,
        "quarantined": 1,
        "unreachable": 0,
        "failed": 0,
    }
    assert summary(tmp_path / "q", data.rename(tmp_path / "moved"))["files"] == 3


@pytest.mark.parametrize(
    ("now", "then", "lapsed"),
    [(f"sureframe {sureframe.__version__}", "sureframe 0.0.9", 0), (f"av {av.__version__}", "av 12.0.0", 2)],
)
def test_results_lapse_with_the_decoder_and_not_with_our_version(tmp_path, now, then, lapsed):
    data = dataset(tmp_path / "data", {"bad.mp4": GOOD.parent / "broken" / "noise.mp4", "good.mp4": small()})
    scan(data, tmp_path / "q")
    for path in (tmp_path / "q").rglob("*.jsonl"):
        path.write_text(path.read_text().replace(now, then))
    found = summary(tmp_path / "q")
    assert (found["lapsed"], found["flags"]["black"]) == (lapsed, None if lapsed else 0)
    assert len(cleaned(tmp_path / "q", unchecked="keep")) == (2 if lapsed else 1)
    assert scan(data, tmp_path / "q").examined == lapsed


@pytest.fixture
def server():
    with Server() as running:
        yield running


@pytest.mark.parametrize("query", ["", "?X-Amz-Signature=secret"])
def test_remote_files_are_grouped_and_their_results_lapse(tmp_path, server, either_way, query):
    files = {
        "a.mp4": small(),
        "b.mkv": numbered.remux(small(), "matroska"),
        "c.mp4": small(),
        "bad.mp4": b"\1",
    }
    urls = [server.add(name, data) + query for name, data in files.items()]
    scan(write(tmp_path / "m.csv", "\n".join(["path", *urls]).encode()), tmp_path / "q")
    assert [row["path"] for row in cleaned(tmp_path / "q", "duplicates")] == urls[:1]
    for number, name in enumerate(["c.mp4", "bad.mp4"]):
        server.add(name, small(number + 1, 30))
    assert [row["path"] for row in cleaned(tmp_path / "q", "duplicates", unchecked="keep")] == [
        urls[0],
        *urls[2:],
    ]


def test_a_folder_of_copies_that_was_deleted_is_not_the_one_kept(tmp_path):
    dataset(tmp_path, {"x/a.mp4": small(), "y/b.mp4": small(), "m.csv": b"path\nx/a.mp4\ny/b.mp4\n"})
    scan(tmp_path / "m.csv", tmp_path / "q")
    shutil.rmtree(tmp_path / "x")
    assert cleaned(tmp_path / "q", "duplicates") == [{"path": f"{tmp_path}/y/b.mp4", "label": ""}]


def test_dropping_duplicates_keeps_each_caption_of_the_first_copy(tmp_path):
    rows = b"path,label,caption\na.mp4,x,one\na.mp4,x,uno\na.mp4,x,one\nb.mp4,x,eins\n"
    dataset(tmp_path, {"a.mp4": small(), "b.mp4": small(), "m.csv": rows})
    scan(tmp_path / "m.csv", tmp_path / "q")
    assert [row["caption"] for row in cleaned(tmp_path / "q", "duplicates")] == ["one", "uno"]


def test_awkward_captions_survive_prepare_and_a_clean_manifest(tmp_path):
    captions = ["A trip\nDownload: https://example.org/trip.mp4", "word " * 40_000, "cut \ud83d"]
    rows = [{"path": "a.mp4", "caption": caption} for caption in captions]
    data = dataset(tmp_path / "data", {"a.mp4": small(), "m.json": json.dumps(rows).encode()})
    sureframe.prepare(data / "m.json", tmp_path / "out", isolate=False)
    prepared = sureframe.VideoDataset(
        tmp_path / "out" / "manifest.csv", 1, crop=8, columns=["caption"], isolate=False
    )
    assert [prepared[row]["caption"] for row in range(3)] == [*captions[:2], "cut \\ud83d"]
    scan(data / "m.json", tmp_path / "q")
    with closing(Findings(tmp_path / "q")) as findings:
        write_clean_manifest(findings, data / "clean.json")
    assert json.loads((data / "clean.json").read_text()) == rows
