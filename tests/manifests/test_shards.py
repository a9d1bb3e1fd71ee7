"""Tar shards are read as WebDataset reads them, and no row is lost or given another's label."""

import gzip
import io
import json
import os
import random
import shutil
import subprocess
import tarfile

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from listing import dataset_of, served, tar_bytes, with_size

import sureframe
from sureframe.storage.members import compressed, tar
from sureframe.storage.sources import key_of

import numbered
from servers import Server
from truth import shown, write

COMPRESSIONS = {".tar": "w", ".tar.gz": "w:gz", ".tgz": "w:gz", ".TAR.BZ2": "w:bz2", ".tar.xz": "w:xz"}


def sample(number, key=None):
    key = key or f"k{number}"
    return [
        (f"{key}.mp4", b"video %d" % number),
        (f"{key}.cls", b"%d" % number),
        (f"{key}.txt", b"text %d" % number),
    ]


def samples(*numbers):
    return [member for number in numbers for member in sample(number)]


def row(number):
    return b"video %d" % number, number, f"text {number}"


def rows_of(path, **options):
    return served(dataset_of(path, columns=["txt"], **options))


def zeroed(data, name, count=512):
    at = data.index(name.encode() + b"\0")
    return data[:at] + bytes(count) + data[at + count :]


KEYS = st.builds(
    "".join,
    st.tuples(
        st.sampled_from(["", "d/", "d.1/", "__meta__/", "x" * 120 + "/"]),
        st.sampled_from(["", "_", "__"]),
        st.text("ab_-: é%;?=#", min_size=1, max_size=4),
    ),
)


@settings(max_examples=25, phases=[Phase.generate])
@given(
    st.lists(st.tuples(KEYS, st.sampled_from(["mp4", "MP4", "webm"]), st.permutations(range(4))), max_size=4),
    st.sampled_from(list(COMPRESSIONS)),
    st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
    st.sampled_from(["cls", "CLS"]),
)
def test_rows_are_those_that_webdataset_reads(tmp_path_factory, drawn, suffix, format, cls):
    from webdataset.tariterators import group_by_keys, tar_file_expander

    members = [("README", b"hello"), ("__index__", b"1"), *sample(99, "first")]
    for number, (key, video, order) in enumerate(drawn):
        parts = [
            (video, b"video %d" % number),
            (cls, b"%d" % number),
            ("txt", "é".encode()),
            ("a.npy", b"\1"),
        ]
        members += [(f"{key}.{parts[place][0]}", parts[place][1]) for place in order]
        members += [*sample(number, "again"), *sample(number, f"once{number}")]
    data = tar_bytes(members, COMPRESSIONS[suffix], format)
    path = write(tmp_path_factory.mktemp("shard") / f"s{suffix}", data)
    theirs = list(group_by_keys(tar_file_expander([{"url": str(path), "stream": io.BytesIO(data)}])))
    dataset = dataset_of(path, columns=["txt", "__key__"])
    expected = [
        (one.get("mp4") or one["webm"], int(one["cls"]), one["txt"].decode(), one["__key__"])
        for one in theirs
    ]
    assert served(dataset) == expected
    keys = [key_of(dataset._packed_rows.source(number)) for number in range(len(dataset))]
    assert len(set(keys)) == len(keys)
    # Each key leads to its own video with no listing at hand.
    assert [found[0] for found in served(dataset_of(keys))] == [one[0] for one in expected]


def test_shards_that_webdataset_writes_give_the_rows_that_hugging_face_reads(tmp_path):
    import datasets
    import webdataset

    with webdataset.ShardWriter(str(tmp_path / "s-%02d.tar.gz"), maxcount=2, verbose=0) as writer:
        for number in range(5):
            writer.write(
                {"__key__": f"k{number}", "mp4": b"video %d" % number, "cls": number, "json": {"a": number}}
            )
    shards = sorted(map(str, tmp_path.glob("*.gz")))
    theirs = datasets.load_dataset(
        "webdataset", data_files=shards, split="train", cache_dir=tmp_path / "cache"
    )
    expected = [(one["mp4"]["bytes"], one["cls"], one["json"]["a"]) for one in theirs.data.to_pylist()]
    assert len(expected) == 5
    assert served(dataset_of(tmp_path / "s-{00..02}.tar.gz", columns=["json.a"])) == expected


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (sample(1)[1:], "missing"),
        (sample(1)[:2], "bad_row"),
        (sample(1)[::2], "bad_row"),
        ([sample(1)[0], ("k1.cls", b" \n"), sample(1)[2]], "bad_row"),
        ([*sample(1)[:2], ("k1.txt", b"\0\0\0")], "bad_row"),
        ([*sample(1), ("k1.webm", b"another")], "bad_row"),
        ([("k1.json", b'{"status": "failed_to_download"}')], "missing"),
    ],
    ids=["no video", "no caption", "no label", "empty label", "no text", "two videos", "only JSON"],
)
def test_a_bad_sample_fails_alone(tmp_path, events, bad, reason):
    path = write(tmp_path / "s.tar", tar_bytes([*sample(0), *bad, *sample(2)]))
    assert rows_of(path) == [row(0), reason, row(2)]
    assert [event["reasons"] for event in events("rows_failed")] == [{reason: 1}]


@pytest.mark.parametrize("broken", [b"{", b"[" * 100_000, b"[" * 200 + b"]" * 200], ids=len)
def test_a_broken_json_file_fails_its_row_only_if_it_is_needed(tmp_path, broken):
    members = [*sample(0), ("k0.json", broken), *sample(1), ("k1.json", b'{"Score": 3}')]
    path = write(tmp_path / "s.tar", tar_bytes(members))
    assert rows_of(path) == [row(0), row(1)]
    assert served(dataset_of(path, columns=["JSON.score"])) == ["bad_row", (b"video 1", 1, 3)]


def test_what_is_no_sample_is_counted(tmp_path):
    others = [
        ("README.md", b""),
        ("README.txt", b""),
        ("LICENSE", b""),
        ("._k0.mp4", b""),
        ("k1.001.mp4", b""),
    ]
    dataset = dataset_of(write(tmp_path / "s.tar", tar_bytes(samples(0, 1) + others)), columns=["txt"])
    assert served(dataset) == [row(0), row(1)]
    assert sorted(dataset._packed_rows.skipped.values()) == [1, 3]
    assert served(dataset_of(tmp_path / "s.tar", path="001.mp4")) == ["missing", (b"", 1)]


def test_a_name_twice_in_a_row_fails_both_samples(tmp_path):
    path = write(tmp_path / "s.tar", tar_bytes([*sample(0), *sample(1, "a"), *sample(2, "a"), *sample(3)]))
    assert rows_of(path) == [row(0), "bad_row", "bad_row", row(3)]


def test_members_in_any_order_make_the_same_rows(tmp_path):
    members = samples(*range(6))
    random.Random(0).shuffle(members)
    assert sorted(rows_of(write(tmp_path / "s.tar", tar_bytes(members)))) == list(map(row, range(6)))


@pytest.mark.parametrize("mode", ["w", "w:gz", "w:bz2"])
def test_joined_tars_give_every_row(tmp_path, events, mode):
    data = b"".join(tar_bytes(sample(number, "same"), mode) for number in range(3))
    assert rows_of(write(tmp_path / "s.tar", data)) == [row(0), row(1), row(2)]
    assert events("shard_damaged") == events("shard_cut_off") == []


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("damage", "lost"),
    [
        (lambda data: zeroed(data, "k0.mp4"), 0),
        (lambda data: zeroed(data, "k1.mp4"), 1),
        (lambda data: zeroed(data, "k1.cls"), 1),
        (lambda data: zeroed(data, "k1.cls", 1024), 1),
        (lambda data: zeroed(data, "k2.txt"), 2),
        (lambda data: data.replace(b"k1.mp4", b"k1.mp5"), 1),
        (lambda data: with_size(data, "k1.mp4", -512), 1),
    ],
)
def test_a_damaged_header_costs_one_row(tmp_path, compress, damage, lost):
    found = rows_of(write(tmp_path / "s.tar", compress(damage(tar_bytes(samples(0, 1, 2))))))
    assert found.pop(lost) in ("missing", "bad_row")
    assert found == [row(number) for number in range(3) if number != lost]


def test_a_sample_that_is_lost_whole_is_counted(tmp_path, events):
    data = tar_bytes([(f"{number}.mp4", b"video %d" % number) for number in range(3)])
    for damaged in (zeroed(data, "1.mp4"), with_size(data, "1.mp4", 1 << 40)):
        found = served(dataset_of(write(tmp_path / "s.tar", damaged)))
        assert [one for one in found if isinstance(one, tuple)] == [(b"video 0", -1), (b"video 2", -1)]
        assert len(found) == 3
    assert len(events("shard_damaged")) == 2


@pytest.mark.parametrize("compress", [bytes, lambda data: gzip.compress(data, 0)])
def test_wherever_a_shard_is_cut_no_row_loses_its_label(tmp_path, events, compress):
    whole = compress(tar_bytes(samples(1, 2)))
    write(tmp_path / "a.tar", tar_bytes(sample(0)))
    cuts = range(0, 6 * 1024, 257)
    for cut in cuts:
        write(tmp_path / "b.tar", whole[:cut])
        found = [one for one in served(dataset_of(tmp_path)) if one != "truncated"]
        count = 1 + sum(
            whole.index(b"%d\0\0" % number, whole.index(b"k%d.cls" % number) + 511) < cut for number in (1, 2)
        )
        assert found == [row(number)[:2] for number in range(count)]
    assert len(events("shard_cut_off")) + len(events("rows_failed")) >= len(cuts)


def test_a_shard_that_is_gone_or_is_no_tar_is_one_failed_row(tmp_path):
    write(tmp_path / "s-0.tar", tar_bytes(sample(0)))
    write(tmp_path / "s-2.tar", b"<html>" * 200)
    write(tmp_path / "s-3.tar", tar_bytes(sample(3)))
    dataset = dataset_of(tmp_path / "s-{0..3}.tar", columns=["txt"])
    assert served(dataset) == [row(0), "missing", "truncated", row(3)]
    assert dataset[1]["source"] == f"all of {tmp_path}/s-1.tar"
    with pytest.raises(ValueError, match=r"s-1\.tar: there is no such file .all 2 rows"):
        dataset_of(tmp_path / "s-{1..2}.tar")
    with pytest.raises(FileNotFoundError):
        dataset_of(tmp_path / "t-{1..2}.tar")


def test_nested_braces_name_each_shard_once(tmp_path):
    for number, name in enumerate(["a", "b", "c08", "c10"]):
        write(tmp_path / f"{name}.tar", tar_bytes(sample(number)))
    assert rows_of(tmp_path / "{a,{b,c{08..10..2}}}.tar") == list(map(row, range(4)))


@pytest.mark.skipif(not shutil.which("tar"), reason="it needs GNU tar")
@pytest.mark.parametrize("format", ["gnu", "pax"])
def test_sparse_members_and_links_are_read(tmp_path, format):
    with (tmp_path / "a.mp4").open("wb") as file:
        file.write(b"start")
        file.seek(1 << 20)
        file.write(b"end")
    os.link(tmp_path / "a.mp4", tmp_path / "b.mp4")
    (tmp_path / "c.mp4").symlink_to("gone.mp4")
    names = ["a.mp4", "b.mp4", "c.mp4"]
    subprocess.run(["tar", "cSf", "s.tar", f"--format={format}", *names], cwd=tmp_path, check=True)
    whole = ((tmp_path / "a.mp4").read_bytes(), -1)
    assert served(dataset_of(tmp_path / "s.tar")) == [whole, whole, "truncated"]


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_replaced_shard_never_puts_a_new_video_under_an_old_label(tmp_path, mode):
    videos = [numbered.encode(frames=2, clip=clip, size=(48, 64)).ljust(4096, b"\0") for clip in range(2)]
    # Both versions have the same names, sizes and dates, and so the same headers.
    old, new = (tar_bytes([("a.mp4", videos[clip]), ("a.cls", b"%d" % clip)], mode) for clip in range(2))
    path = write(tmp_path / "s.tar", old)
    dataset = sureframe.VideoDataset(path, [0], size=(48, 64), isolate=False)
    assert shown(dataset[0]["frames"]) == [(0, 0)]
    write(tmp_path / "copy", old).replace(path)
    assert shown(dataset[0]["frames"]) == [(0, 0)], "the same content is still served"
    write(tmp_path / "new", new).replace(path)
    assert [dataset[0]["ok"] for _ in range(2)] == [False, False]


def test_a_gzip_shard_is_not_inflated_from_its_start_for_each_row():
    class Counted(io.BytesIO):
        count = 0

        def read(self, count):
            Counted.count += count
            return super().read(count)

    content = random.Random(0).randbytes(4 << 20)
    file = Counted(gzip.compress(content[:999], 1) + bytes(7) + gzip.compress(content[999:], 1))
    checkpoints = compressed.Checkpoints(most=8)
    assert compressed.content_of(file, "v", checkpoints).read(0, 5 << 20) == content
    for at in (4_000_000, 3, 2_000_000):
        Counted.count = 0
        assert compressed.content_of(file, "v", checkpoints).read(at, 9999) == content[at : at + 9999]
        assert Counted.count < 1 << 20


def test_too_many_members_are_refused():
    data = tar_bytes(samples(0, 1))
    assert (
        len(tar.list_members(compressed.Content(io.BytesIO(data)), len(data), lambda *_: False, 6).entries)
        == 6
    )
    with pytest.raises(sureframe.StorageError, match="limit of 5"):
        tar.list_members(compressed.Content(io.BytesIO(data)), len(data), lambda *_: False, 5)


def test_listing_honours_retries_and_timeout_and_shows_no_secret(events):
    with Server() as server:
        url = server.add("s-0.tar.gz", tar_bytes(sample(0), "w:gz")).replace("://", "://me:hunter22@")
        url += "?X-Amz-Algorithm=AWS4-HMAC-SHA256&X-Amz-Credential=hunter22&X-Amz-Signature=hunter22"
        assert rows_of(url.replace("s-0", "s-{0..1}")) == [row(0), "missing"]
        errors = []
        for fault, options, says in [
            (503, {"retries": 1}, "tried 2 times"),
            ("stall", {"retries": 0, "timeout": 0.1}, "nothing for 1 s"),
        ]:
            server.fault = lambda method, number, fault=fault: fault
            with pytest.raises(ValueError, match=says) as raised:
                dataset_of(url, **options)
            errors.append(raised.value)
        server.fault = lambda method, number: 403
        with pytest.raises(ValueError, match="all 20 rows") as raised:
            dataset_of(url.replace("s-0", "s-{0..9999}"))
    assert "hunter22" not in json.dumps([*errors, raised.value, events("rows_failed")], default=str)


@pytest.mark.parametrize("label", [b"oops", b"[1, 2]", b"<html>", b"1e99"])
def test_a_cls_file_that_holds_no_number_fails_alone(tmp_path, label):
    members = [*sample(0), ("k1.mp4", b""), ("k1.cls", label), ("k1.txt", b""), *sample(2)]
    assert rows_of(write(tmp_path / "s.tar", tar_bytes(members))) == [row(0), "bad_row", row(2)]


@pytest.mark.parametrize("keys", [("a.f137", "b.f22"), ("a", "b_1.5_2.0")])
def test_a_name_with_dots_in_it_keeps_its_label(tmp_path, keys):
    path = write(tmp_path / "s.tar", tar_bytes(sample(3, keys[0]) + sample(4, keys[1])))
    assert served(dataset_of(path)) == [(b"video 3", 3), (b"video 4", 4)]


def test_a_hidden_video_and_an_empty_shard_are_counted(tmp_path):
    write(tmp_path / "0.tar", tar_bytes(sample(0) + sample(1, ".hidden")))
    write(tmp_path / "1.tar", tar_bytes([]))
    assert list(dataset_of(tmp_path).skipped.values()) == [1, 1]


def test_a_cut_between_two_samples_is_counted(tmp_path):
    data = tar_bytes(samples(0, 1, 2))
    dataset = dataset_of(write(tmp_path / "s.tar", data[: data.index(b"k2.mp4")]), columns=["txt"])
    assert served(dataset) == [row(0), row(1)]
    assert list(dataset.skipped.values()) == [1]
