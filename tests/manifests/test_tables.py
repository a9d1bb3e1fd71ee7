"""Parquet files, Hugging Face datasets and records, whose columns may hold the videos."""

import json
import os

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from listing import dataset_of, served

from truth import write


def parquet(path, records, names=None, **options):
    table = pyarrow.Table.from_pylist(records)
    if names:
        features = {"label": {"_type": "ClassLabel", "names": names}}
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    pyarrow.parquet.write_table(table, write(path, b""), **{"row_group_size": 2} | options)
    return path


def hugging_face(records):
    import datasets

    return datasets.Dataset(pyarrow.Table.from_pylist(records))


FORMS = {
    "dicts": lambda folder, records: records,
    "Parquet": lambda folder, records: parquet(folder / "a.parquet", records),
    "Arrow": lambda folder, records: pyarrow.Table.from_pylist(records),
    "Hugging Face": lambda folder, records: hugging_face(records),
}


@settings(max_examples=12)
@given(
    st.lists(st.tuples(st.booleans(), st.integers(0, 2), st.text(max_size=3)), max_size=7),
    st.permutations(["cat", "dog", "7"]),
    st.integers(1, 4),
)
def test_rows_are_those_that_hugging_face_wrote(tmp_path_factory, drawn, names, group):
    import datasets

    drawn = [*drawn, (True, 0, "last")]
    features = datasets.Features(
        video=datasets.Video(decode=False),
        label=datasets.ClassLabel(names=names),
        Caption=datasets.Value("string"),
    )
    records = [
        {
            "video": {"bytes": b"%d" % number, "path": "x.mp4"} if has_video else None,
            "label": label,
            "Caption": text,
        }
        for number, (has_video, label, text) in enumerate(drawn)
    ]
    theirs = datasets.Dataset.from_list(records, features).shuffle(seed=0)
    path = tmp_path_factory.mktemp("table") / "a.parquet"
    theirs.to_parquet(path, batch_size=group)
    expected = [
        (one["video"]["bytes"], one["label"], one["Caption"]) if one["video"] else "missing" for one in theirs
    ]
    for source in (theirs, path):
        dataset = dataset_of(source, columns=["caption"])
        assert (served(dataset), dataset.classes) == (expected, names)


def test_class_labels_are_matched_by_name(tmp_path):
    records = [{"video": b"%d" % label, "label": label} for label in (0, 1, -1, 2)]
    first = parquet(tmp_path / "a.parquet", records[:2], ["cat", "dog"])
    second = parquet(tmp_path / "b.parquet", records, ["dog", "eel"])
    both = dataset_of([first, second])
    assert both.classes == ["cat", "dog", "eel"]
    assert served(both) == [(b"0", 0), (b"1", 1), (b"0", 1), (b"1", 2), (b"-1", -1), "bad_row"]
    assert dataset_of(first, classes=["dog", "eel", "cat"]).labels.tolist() == [2, 0]
    with pytest.raises(ValueError, match="row 1: the label 'eel' is not in classes="):
        dataset_of(second, classes=dataset_of(first).classes)


@pytest.mark.parametrize("label", [int, lambda number: b"%d" % number], ids=["number", "bytes"])
def test_a_replaced_parquet_file_never_puts_a_new_video_under_an_old_label(tmp_path, label):
    def save(order):
        records = [{"video": b"%d" % number, "label": label(number)} for number in order]
        parquet(tmp_path / "new", records, compression="none").replace(tmp_path / "a.parquet")
        os.utime(tmp_path / "a.parquet", (1, 1))

    save([0, 1])
    dataset = dataset_of(tmp_path / "a.parquet")
    assert served(dataset) == [(b"0", 0), (b"1", 1)]
    save([0, 1])
    assert served(dataset) == [(b"0", 0), (b"1", 1)], "the same content is still served"
    save([1, 0])  # It has the same size, date and footer.
    assert served(dataset) == ["missing", "missing"]


def test_hive_partitions_are_columns(tmp_path):
    write(tmp_path / "a.mp4", b"a")
    for folder in ("label=sea%20lion/year=2024", "label=cat/year=__HIVE_DEFAULT_PARTITION__", "_temporary"):
        parquet(tmp_path / "table" / folder / "part-0.parquet", [{"path": str(tmp_path / "a.mp4")}])
    for source in (tmp_path / "table", tmp_path / "table/label*/*/*.parquet"):
        dataset = dataset_of(source, columns=["year"])
        assert (served(dataset), dataset.classes) == ([(b"a", 0, None), (b"a", 1, 2024)], ["cat", "sea lion"])


def test_a_damaged_row_group_or_file_fails_alone(tmp_path):
    path = parquet(
        tmp_path / "a.parquet", [{"video": b"%d" % number, "label": number} for number in range(5)]
    )
    at = pyarrow.parquet.ParquetFile(path).metadata.row_group(1).column(1).data_page_offset
    data = path.read_bytes()
    write(path, data[:at] + b"\xff" * 9 + data[at + 9 :])
    write(tmp_path / "b.parquet", data[:-9])
    assert served(dataset_of(tmp_path)) == [(b"0", 0), (b"1", 1), "bad_row", "bad_row", (b"4", 4), "bad_row"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "record",
    [
        {"thumbnail": b"jpeg", "video_bytes": b"v"},
        {"jpg": b"jpeg", "data": b"v"},
        {"a": b"other", "MP4": b"v"},
        {"video": {"bytes": b"v", "path": "gone.mp4", "fps": 30}},
        {"video": b"v", "url": "gone.mp4", "frames": [b"jpeg"]},
    ],
    ids=lambda record: "+".join(record),
)
def test_the_video_is_found_among_other_bytes(tmp_path, form, record):
    video = next(name for name, value in record.items() if value == b"v" or isinstance(value, dict))
    found = served(dataset_of(FORMS[form](tmp_path, [record | {video: None}, record])))
    assert found[0] in ("missing", "bad_row")
    assert found[1] == (b"v", -1)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("record", "says"),
    [
        ({"left": b"a", "right": b"b"}, r"\['left', 'right'\] is the video: name it with path="),
        ({"thumbnail": b"a"}, r"\['thumbnail'\] is the video"),
        ({"video": [b"a", b"b"]}, "'video' holds a list"),
        ({"video": [{"bytes": b"a", "path": "a.mp4"}]}, "'video' holds a list"),
        ({"video": ["a.mp4", "b.mp4"]}, "'video' holds a list"),
        ({"id": "a", "verb": 3}, r"no column holds the path: name one of \['id', 'verb'\]"),
    ],
    ids=lambda value: "",
)
def test_a_table_whose_video_is_in_doubt_is_refused_by_name(tmp_path, form, record, says):
    with pytest.raises(ValueError, match=says):
        dataset_of(FORMS[form](tmp_path, [record]))


def test_an_objects_repr_is_no_path():
    with pytest.raises(ValueError, match="'video' holds a object, and not one video"):
        dataset_of([{"video": object()}])


@pytest.mark.parametrize("form", [*FORMS, "CSV"])
def test_a_first_row_with_no_video_leaves_no_doubt_about_the_others(tmp_path, form):
    path = str(write(tmp_path / "a.mp4", b"a"))
    records = [{"video": None, "source": "web"}, {"video": path, "source": "web"}]
    text = write(tmp_path / "m.csv", b"video,source\n,web\na.mp4,web\n")
    bad, good = served(dataset_of(text if form == "CSV" else FORMS[form](tmp_path, records)))
    assert (bad in ("missing", "bad_row"), good) == (True, (b"a", -1))


def test_a_streaming_dataset_is_refused_by_name():
    with pytest.raises(ValueError, match=r"streaming dataset \(IterableDataset\)"):
        dataset_of(hugging_face([{"video": b"a"}]).to_iterable_dataset())


def test_a_row_with_no_label_among_labelled_ones_is_counted(events):
    records = [{"video": b"", "label": label} for label in (3, None, "N/A")]
    assert dataset_of(records).labels.tolist() == [3, -1, -1]
    assert [event["count"] for event in events("rows_unlabelled")] == [2]


def test_no_message_about_a_row_holds_a_secret(tmp_path, events):
    url = "https://me:" + "hunter22" * 20 + "@127.0.0.1:9/a?sig=hunter22&sv=1"
    messages = []
    for text in (
        f"{url},cat\n{url},dog\n",
        f"path,start\na.mp4,{url}\n",
        f"path,label\na.mp4,1\nb.mp4,{url}\n",
    ):
        with pytest.raises(ValueError, match=r"m\.csv") as raised:
            dataset_of(write(tmp_path / "m.csv", text.encode()))
        messages.append(raised.value)
    assert len(dataset_of([{"path": "a.mp4"}, {"path": url, "end": url}, (url, url, url)])) == 3
    assert "hunter22" not in str([messages, events("rows_failed")])


def test_a_partition_counts_at_any_depth_but_takes_no_role_from_a_column(tmp_path):
    parquet(tmp_path / "deep/label=3/batch/a.parquet", [{"video": b"a"}])
    assert served(dataset_of(tmp_path / "deep")) == [(b"a", 3)]
    path = parquet(tmp_path / "class=9/a.parquet", [{"video": b"a", "category": 4}])
    assert served(dataset_of(path)) == [(b"a", 4)]
    assert served(dataset_of(path, label="class")) == [(b"a", 9)]
