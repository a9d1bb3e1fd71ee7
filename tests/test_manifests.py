"""Tests that folders and manifests are read in the forms that people save them in."""

import codecs
import csv
import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

import sureframe
from sureframe.datasets.packed_rows import PackedRows
from sureframe.manifests.manifest import Manifest
from sureframe.manifests.rows import ManifestOptions

from truth import GOOD, numbers, write

EXPECTED = [("a/one two.mp4", 1), ("b/café, au lait.avi", 0), ("b/3.mp4", 1)]
CSV = 'path,label\na/one two.mp4,run\n"b/café, au lait.avi",jump\nb/3.mp4,run\n'
LIST = "a/one two.mp4 1\nb/café, au lait.avi 0\nb/3.mp4 1\n"


@pytest.fixture
def read(tmp_path):
    def rows(text, name="m.csv", classes=None, **options):
        manifest = write(tmp_path / name, text if isinstance(text, bytes) else text.encode())
        found = PackedRows(Manifest(manifest, ManifestOptions(**options)), classes)
        return [(found.source(n).removeprefix(f"{tmp_path}/"), found.labels[n]) for n in range(len(found))]

    return rows


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        LIST,
        *(
            text.encode(codec)
            for text in (CSV, LIST)
            for codec in ("utf-8-sig", "utf-16", "utf-16-be", "cp1252")
        ),
        *(f"\ufeff{CSV}".encode(codec) for codec in ("utf-16-be", "utf-32-le", "utf-32-be")),
        *(f"视频\n{CSV}".encode(codec) for codec in ("utf-16-le", "utf-16-be")),
        f"{'视频' * 200}\n{CSV}".encode("utf-16"),
        codecs.BOM_UTF8 + CSV.encode("cp1252"),
        *(text.replace("\n", ending) for text in (CSV, LIST) for ending in ("\r\n", "\r", "\n\n", "  \n")),
        *(text.replace("/", "\\") for text in (CSV, LIST)),
        *(f"Training set, spring export\n\n{text}" for text in (CSV, LIST)),
        f"Video,\n,\n{CSV},\n",
        f"# made by a script\n{CSV}# b/4.mp4,run\n",
        f"path label\n{LIST}",
        CSV + "path,label\n",
        CSV.rstrip(),
        CSV.replace("run", "run\u00e9", 1).replace("3.mp4,run", "3.mp4,rune\u0301"),
        CSV.replace("path,label", " File Name , CLASS "),
        CSV.replace("path,label\n", ""),
        CSV.replace("run", "1.0").replace("jump", "0.0"),
        "sep=;\nid;Video_Path;Label;\n7;a/one two.mp4;run;\n8;b/café, au lait.avi;jump;\n9;b/3.mp4;run;\n",
        "label\tfile_name\nrun\ta/one two.mp4\njump\tb/café, au lait.avi\nrun\tb/3.mp4\n",
        "run;a/one two.mp4\njump;b/café, au lait.avi\nrun;b/3.mp4\n",
        LIST.replace(" 1\n", "\t1\n").replace(" 0\n", "\t0\n"),
        'path,label,caption\na/one two.mp4,1,"two\nlines"\n"b/café, au lait.avi",0,\nb/3.mp4,1,x\n',
        "".join(json.dumps({"Label": label, "video": path}) + "\n\n" for path, label in EXPECTED),
    ],
    ids=lambda text: "",
)
def test_a_manifest_as_people_save_it_reads_like_a_clean_one(read, text):
    assert read(text) == EXPECTED


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("path,label\na.mp4,1\nb,c.mp4,2\n", "line 3: it has 3 fields for 2 columns"),
        ("path,label\na.mp4,1\nb.mp4\n", "line 3: it has 1 of the header's 2 fields"),
        ("path,label\n\n,1\n", "line 3: the path is empty"),
        ('path,label\n"a.mp4,1\nb.mp4,2\nc.mp4,3\n', "line 2: a quote is not closed"),
        ('path,label\na.mp4,"x\nb.mp4,y\n', "line 2: a quote is not closed"),
        ("path,file,label\na.mp4,b.mp4,1\n", "line 1: 'path' and 'file' could each be the path"),
        ("path,class,category\na.mp4,x,y\n", "could each be the label"),
        ("foo,bar\na.mp4,1\n", "line 1: no column holds the path"),
        ("a.mp4,1,2\n", "line 1: there is no header"),
        ("a.mp4 1\nb.mp4 120 3\n", "line 2: three fields could be DALI's"),
        ("a.mp4 1\nb.mp4 2\nc.mp4 3o\n", "line 3: the label '3o' is a name"),
        ("path,label\na.mp4,run\nb.mp4,Run\n", "line 3: the labels 'run' and 'Run' look like one class"),
        ("path,start,end\na.mp4,5,2\n", "line 2: the end .2. is not after"),
        ("path,start\na.mp4,soon\n", "line 2: 'soon' is not a time"),
        ('{"path": "a.mp4"}\n{"path": \n', "line 2: it is not JSON"),
        ('{"path": "a.mp4", "label": [1, 2]}\n', "line 1: .* is several labels"),
        ("path,label\n", "has no videos"),
        (b"PAR1\0\0\0\0\1\2", "not text"),
        (b"PAR1\x15\0\x15\x20a.mp4", "not text"),
        (b"\0\0\0\x20ftypisom", "not text"),
        (CSV.encode("utf-16")[:-1], "cut short"),
    ],
    ids=lambda text: "",
)
def test_an_ambiguous_manifest_gets_the_line_and_the_cause(read, text, says):
    with pytest.raises(ValueError, match=rf"m\.csv.*{says}"):
        read(text)


@pytest.mark.parametrize("name", ["é.mp4", "½±§€.mp4", "ÀÉÎÕÜ.mp4"])
@pytest.mark.parametrize("ascii_lines", [0, 2000])
def test_windows_1252_is_read_however_short_or_late(read, name, ascii_lines):
    text = "a.mp4 1\n" * ascii_lines + f"{name} 0"
    assert read(text.encode("cp1252"))[-1] == (name, 0)


def test_lines_in_utf_8_and_windows_1252_can_be_mixed(read):
    text = "é.mp4 été\n"
    assert read(text.encode() + text.encode("cp1252")) == [("é.mp4", 0), ("é.mp4", 0)]


def test_a_path_that_is_not_utf_8_finds_the_file_with_those_bytes(read, tmp_path):
    name = os.fsdecode(b"caf\xe9.mp4")
    write(tmp_path / name, b"")
    assert read(b"caf\xe9.mp4 1\n") == [(name, 1)]


@given(
    st.lists(
        st.text(st.characters(categories=["L", "N", "P", "Zs"], exclude_characters="\\/#"), min_size=1),
        min_size=1,
    )
)
def test_any_name_survives_a_csv_writer(tmp_path_factory, names):
    paths = [f"d/{name}.mp4" for name in names]
    manifest = tmp_path_factory.getbasetemp() / "names.csv"
    with manifest.open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label"), *((path, 3) for path in paths)])
    found = PackedRows(Manifest(manifest, ManifestOptions(root="s3://bucket")), None)
    assert [found.source(row) for row in range(len(found))] == [f"s3://bucket/{path}" for path in paths]


def test_columns_can_be_named_or_built_from_a_template(read):
    text = "Class,FileName,n,Grade\nrun,a,7,x\njump,b,8,y\n"
    assert read(text, path="{Class}/{filename}_{n:03d}.mp4", label="grade") == [
        ("run/a_007.mp4", 0),
        ("jump/b_008.mp4", 1),
    ]
    with pytest.raises(ValueError, match="asks for 'Name'"):
        read(text, path="{Class}/{Name}")


def test_labels_are_kept_or_numbered_in_sorted_order_or_by_classes(read):
    assert [label for _, label in read("a.mp4 7\nb.mp4 400\nc.mp4\n")] == [7, 400, -1]
    assert [label for _, label in read("path,label\na.mp4,3.5\nb.mp4,4\n")] == [3.5, 4]
    assert [label for _, label in read(CSV, classes=["run", "walk", "jump"])] == [0, 2, 0]
    assert [label for _, label in read(CSV, classes={"run": 9, "jump": 4})] == [9, 4, 9]
    with pytest.raises(ValueError, match="line 3: the label 'jump' is not in classes"):
        read(CSV, classes=["run"])


@pytest.mark.parametrize(
    "folder",
    ["", "passing ball (in game)/", "passing_ball_in_game/", "train/", "train/passing_ball_(in_game)/"],
)
def test_kinetics_files_are_found_and_not_trimmed_again(tmp_path, folder):
    write(tmp_path / f"{folder}-a_b_000012_000022.mp4", GOOD / "h264.mp4")
    text = b"label,youtube_id,time_start,time_end,split\npassing ball (in game),-a_b,12,22,train\n"
    with sureframe.VideoDataset(write(tmp_path / "k.csv", text), 2, size=(72, 128)) as dataset:
        assert numbers(dataset[0]["frames"]) == [0, 39]
        assert dataset.classes == ["passing ball (in game)"]


def test_ucf101_test_lists_get_the_ids_of_its_train_lists(read, tmp_path):
    write(tmp_path / "classInd.txt", b"1 Archery\r\n2 Biking\r\n")
    assert read("Biking/v_1.avi 2\r\n", "trainlist01.txt") == read("Biking/v_1.avi\r\n", "testlist01.txt")
    assert read("Biking/v_1.avi 2\nArchery/v.avi 1\n", label="{folder}") == [
        ("Biking/v_1.avi", 1),
        ("Archery/v.avi", 0),
    ]


def test_three_fields_are_read_as_the_format_says(read):
    assert read("a.mp4 120 3\n", format="slowfast") == [("a.mp4", 3)]
    assert read("a.mp4 120 3\n", format="dali") == [("a.mp4", 120)]


@pytest.mark.parametrize(
    ("text", "frames"),
    [
        ("path,start,end\nh264.mp4,0.4,0.8\n", [10, 19]),
        ("path;start;end\nh264.mp4;0,4;\n", [10, 39]),
        ('{"path": "h264.mp4", "end": "0:00.2"}', [0, 4]),
        ("h264.mp4 0 0.4 0.8\n", [10, 20]),  # DALI includes the end.
        ("h264.mp4 0 0.41 0.81\n", [10, 21]),
        ("h264.mp4 0 0.4 0\n", [10, 39]),
        ("path,start\nh264.mp4,9\n", [-1, -1]),
    ],
)
def test_start_and_end_narrow_the_video(tmp_path, text, frames):
    with sureframe.VideoDataset(
        write(tmp_path / "m.txt", text.encode()), 2, root=GOOD, size=(72, 128)
    ) as dataset:
        item = dataset[0]
        assert dataset.decoder.quarantine.entries() == []
    assert item["indices"].tolist() == frames
    assert not item["ok"] or numbers(item["frames"]) == frames


def test_a_folders_subfolders_are_its_classes(tmp_path):
    for name in (
        "b/x.WEBM",
        "b/deep/y.mp4",
        "a/z.avi",
        "a/._z.avi",
        "a/notes.txt",
        "ledger/x.jsonl",
        ".git/x.mp4",
    ):
        write(tmp_path / name, b"")
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    (tmp_path / "aa").mkdir()
    dataset = sureframe.VideoDataset(tmp_path, 1, crop=8)
    assert dataset.classes == ["a", "aa", "b"]
    assert dataset.labels.tolist() == [0, 2, 2]
