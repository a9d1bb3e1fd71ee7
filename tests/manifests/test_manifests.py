"""Tests that folders and manifests are read in the forms that people save them in."""

import csv
import json
import os
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import sureframe
from sureframe.datasets.rows.packed_rows import PackedRows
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
        return [shown(found, row) for row in range(len(found))]

    def shown(found, row):
        if found.failure(row):
            return f"{found.failure(row).key.removesuffix(f' of {tmp_path}/m.csv')}: {found.failure(row).message}"
        return found.source(row).removeprefix(f"{tmp_path}/"), found.labels[row]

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
        *(text.replace("\n", ending) for text in (CSV, LIST) for ending in ("\r\n", "\r", "\n\n", "  \n")),
        *(text.replace("/", "\\") for text in (CSV, LIST)),
        *(f"Training set, spring export\n\n{text}" for text in (CSV, LIST)),
        f"Video,\n,\n{CSV},\n",
        f"# made by a script\n{CSV}# b/4.mp4,run\n",
        f"path label\n{LIST}",
        CSV + "path,label\n",
        CSV.rstrip(),
        CSV.replace("label", "label,note").replace("run\n", "run,a\0b\n"),
        ",\n".join(json.dumps({"path": path, "label": label}) for path, label in EXPECTED),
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
        ("path,label\n\n,1\n", "line 3: the path is empty"),
        ("path,file,label\na.mp4,b.mp4,1\n", "line 1: 'path' and 'file' could each be the path"),
        ("path,class,category\na.mp4,x,y\n", "could each be the label"),
        ("foo,bar\na.mp4,1\n", "line 1: no column holds the path"),
        ("a.mp4,1,2\n", "line 1: there is no header"),
        ("a.mp4 90 1\nb.mp4 120 3\n", "line 1: three fields could be DALI's"),
        ("a.mp4 1\nb.mp4 2\nc.mp4 3o\n", "line 3: the label '3o' is a name"),
        ("path,label\na.mp4,run\nb.mp4,Run\n", "line 3: the labels 'run' and 'Run' look like one class"),
        ("path,start,end\na.mp4,5,2\n", "line 2: the end .2. is not after"),
        ("path,start\na.mp4,soon\n", "line 2: 'soon' is not a time"),
        ('{\n "videos": [\n  {"path": "a.mp4"}\n ]\n}', "line 1: one JSON object runs over several lines"),
        (
            "id,subject,scene\n46GP8,HR43,Kitchen\nN11GT,0KZ7,Stairs\n",
            "line 1: no column holds the path.*'subject'",
        ),
        ("Clips\n\nid\tscene\n46GP8\tKitchen\nN11GT\tStairs\n", "line 3: no column holds the path"),
        ("uid;verb\n0;3\n1;7\n", "line 1: no column holds the path"),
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
@pytest.mark.parametrize("ascii_lines", [0, 1, 600])
def test_windows_1252_is_read_however_short_or_late(read, name, ascii_lines):
    text = f"{'a' * 2000}.mp4 1\n" * ascii_lines + f"{name} 0"
    assert read(text.encode("cp1252"))[-1] == (name, 0)


@pytest.mark.parametrize("start", ["", "\ufeff"])
def test_a_line_in_another_encoding_than_the_rest_fails_by_name(read, start):
    text = "é.mp4 été\n"
    good, bad = read((start + text).encode() + text.encode("cp1252"))
    assert good == ("é.mp4", 0)
    assert bad.startswith("line 2: it isn't in the encoding")


GOOD_LINES = {
    "path,label,start,end\n": "{}.mp4,1,,\n",
    "": "{}.mp4 1\n",
    "\n": '{{"path": "{}.mp4", "label": 1}}\n',
}


@pytest.mark.parametrize(
    ("header", "line", "says"),
    [
        *(
            ("path,label,start,end\n", line, says)
            for line, says in [
                ("b,c.mp4,2,0,1", "it has 5 fields for 4 columns"),
                ("b.mp4", "it has 1 of the header's 4 fields"),
                (",no such class,,", "the path is empty"),
                ('"b.mp4,1,,', "a quote is not closed"),
                ('b.mp4,"1,,', "a quote is not closed"),
                ("b.mp4,1,5,2", "the end .2. is not after"),
                ("b.mp4,1,soon,", "'soon' is not a time"),
                ("b.mp4,1,00:00:01:12,", "'00:00:01:12' is not a time"),
                ("b" * 20_000 + ".mp4,1,,", "the path is longer than the limit of 16,384"),
            ]
        ),
        ("", "b.mp4 120 3", "three fields could be DALI's"),
        ("\n", '{"path": ', "it is not JSON"),
        ("\n", '{"path": null}', "the path is empty"),
        ("\n", '{"caption": "x"}', "no column holds the path"),
        ("\n", '{"path": ["a.mp4", "b.mp4"]}', "'path' holds a list"),
        ("\n", '{"path": "b.mp4", "x": ' + "[" * 101 + "]" * 101 + "}", ".*the limit of 100 levels"),
        ("\n", '{"path": "b.mp4", "x": ' + "[" * 100_000, ".*the limit of 100 levels"),
    ],
    ids=lambda text: "",
)
def test_a_bad_line_fails_alone_and_is_counted(read, events, header, line, says):
    good = GOOD_LINES[header]
    first, bad, *rest = read(f"{header}{good.format('a')}{line}\n{good.format('c')}{good.format('d')}")
    assert [first, *rest] == [("a.mp4", 1), ("c.mp4", 1), ("d.mp4", 1)]
    assert re.match(f"line {3 if header else 2}: {says}", bad)
    assert [event["count"] for event in events("rows_failed")] == [1]


def test_an_open_quote_swallows_no_row_whose_path_has_no_extension(read):
    rows = read('id,label,text\na,1,"open\nb,2,x\nc,3,"shut" again\n', path="{id}.mp4")
    assert rows == ["line 2: a quote is not closed", ("b.mp4", 2), ("c.mp4", 3)]


@pytest.mark.parametrize(
    "text",
    [CSV + "Total,3\n", CSV + ",Total\n", CSV + "Grand Total:,\n", CSV + "SUM\n", LIST + "Total 2\n"],
    ids=lambda text: "",
)
def test_a_line_of_totals_is_skipped_and_counted(read, events, text):
    assert read(text) == EXPECTED
    assert [event["skipped"] for event in events("rows_skipped")] == [{"lines of totals": 1}]


def test_a_failed_row_changes_no_class_id(read):
    assert read("path,label,end\na.mp4,ant,soon\nb.mp4,bee,\n")[1] == ("b.mp4", 1)
    assert read("path,label,end\na.mp4,BEE,soon\nb.mp4,bee,\n")[1] == ("b.mp4", 0)


def test_a_class_may_be_called_sum(read):
    assert read("label,id\nsum,7\ndiff,8\n", path="{id}.mp4") == [("7.mp4", 1), ("8.mp4", 0)]


@pytest.mark.parametrize("name", ["M.JSON", "m.txt"])
def test_a_json_array_is_read_under_any_name(read, name):
    records = [{"path": path, "label": label} for path, label in EXPECTED]
    assert read(json.dumps(records, indent=1), name) == EXPECTED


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
    with sureframe.VideoDataset(write(tmp_path / "k.csv", text), 2, size=(72, 128), isolate=False) as dataset:
        assert numbers(dataset[0]["frames"]) == [0, 39]
        assert dataset.classes == ["passing ball (in game)"]
    by_folder = PackedRows(Manifest(tmp_path / "k.csv", ManifestOptions(label="{folder}")), None)
    assert list(by_folder.class_ids) == folder.split("/")[-2:-1]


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
        ("h264.mp4 0 0.4 -1\n", [10, 39]),
        ('path,start,end\nh264.mp4,0.4,"1,200.5"\n', [10, 39]),
        ("path;start;end\nh264.mp4;0,400;1.200,5\n", [10, 39]),
        ("path,start_timestamp,stop_timestamp\nh264.mp4,00:00:00.40,00:00:00.80\n", [10, 19]),
        ("path,start\nh264.mp4,9\n", [-1, -1]),
    ],
)
def test_start_and_end_narrow_the_video(tmp_path, text, frames):
    with sureframe.VideoDataset(
        write(tmp_path / "m.txt", text.encode()), 2, root=GOOD, size=(72, 128), isolate=False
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


def test_a_caption_may_start_like_a_comment(read):
    assert read("caption,path,label\n# 1 fan,a.mp4,3\n# a note\nplain,b.mp4,4\n") == [
        ("a.mp4", 3),
        ("b.mp4", 4),
    ]


@pytest.mark.parametrize(
    "text",
    [
        "path,label\na.mp4,3\n# b.mp4,4\n",
        "a.mp4 3\n# b.mp4 4\n",
        "b.webp 4\na.mp4 3\n",
        "id,path,label\n7,a.mp4,3\nCount,1,1\n",
    ],
)
def test_a_line_that_may_have_been_a_row_is_counted(read, events, text):
    assert read(text) == [("a.mp4", 3)]
    assert [event["count"] for event in events("rows_skipped")] == [1]


@pytest.mark.parametrize(
    ("name", "text"),
    [("m.csv", ",4\na.mp4,3\n"), ("m.jsonl", '{"path": "b.mp4", "tags": [\n{"path": "a.mp4", "label": 3}\n')],
)
def test_a_bad_first_line_fails_like_any_other(read, name, text):
    bad, good = read(text, name)
    assert bad.startswith("line 1")
    assert good == ("a.mp4", 3)


@pytest.mark.parametrize("names", ["Start (s),End (s)", "start_time_sec,end_time_sec", "t_start,t_end"])
def test_a_spans_columns_may_name_their_unit(tmp_path, names):
    path = write(tmp_path / "m.csv", f"path,{names}\na.mp4,1.5,2\n".encode())
    assert [row.segment[:2] for row in Manifest(path, ManifestOptions())] == [(1.5, 2)]


def test_an_id_or_a_caption_that_starts_like_a_total_is_a_row(read):
    assert read("id,label\nSuM4xk2Lq0w,3\nTotal,3\n", path="{id}.mp4") == [("SuM4xk2Lq0w.mp4", 3)]
    assert read("caption,id,label\nSum 41 live,a,3\n", path="{id}.mp4") == [("a.mp4", 3)]
