"""Any bytes give rows or a named error, and input past a limit is refused quickly.

For a long run, set FUZZ_EXAMPLES to some tens of thousands and pass --timeout=0.
"""

import gzip
import os
import tarfile

import pyarrow
import pyarrow.parquet
from hypothesis import given, settings
from hypothesis import strategies as st
from listing import tar_bytes, with_size

import sureframe
from sureframe.datasets.rows.packed_rows import PackedRows
from sureframe.manifests.manifest import Manifest
from sureframe.manifests.rows import EVERY_COLUMN, ManifestOptions, Wanted
from sureframe.storage.retry import RetryPolicy
from sureframe.storage.sources import resolve

from truth import python, run, write

fuzzed = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", "100")))
WANTED = st.sampled_from([Wanted(), Wanted(["txt"]), Wanted(["label"], others=True), EVERY_COLUMN])
WORDS = [
    *[
        "path",
        "label",
        "start",
        "end",
        "txt",
        "split",
        "video",
        "bytes",
        "youtube_id,time_start,time_end",
        "Total",
    ],
    *[
        "a.mp4",
        "d/../b.avi",
        "1",
        "-1",
        "0.5",
        "1:2",
        "1e999",
        "nan",
        "9" * 5000,
        "null",
        "true",
        "train",
        "é",
    ],
    *[
        ",",
        ",",
        ";",
        "\t",
        "|",
        " ",
        "\n",
        "\n",
        "\r",
        '"',
        "'",
        "#",
        "\\",
        "\0",
        "\ufeff",
        "\uffff",
        "\\ud800",
    ],
    *["{", "}", "[", "]", ":", '{"path": ', '{"path": "a.mp4", "label": ', '{"video": {"bytes": ', "}\n"],
]
HEADERS = [
    "",
    "path,label\n",
    "path,start,end,txt,split\n",
    "youtube_id,time_start,time_end,label\n",
    "a.mp4 1\n",
]
OPTIONS = [{}, {"path": "{path}_{start:03d}"}, {"label": "{folder}"}, {"split": "train"}, {"format": "dali"}]
EDITS = st.lists(st.tuples(st.floats(0, 1), st.binary(max_size=12) | st.just(bytes(512))), max_size=4)


def edited(data, edits):
    for place, new in edits:
        at = int(place * len(data))
        data = data[:at] + new + data[at + len(new) :] if new else data[:at]
    return data


def check(path, options, wanted, is_read=True):
    """The rows, which are all counted, or None after an error that names the file or the option."""
    try:
        manifest = Manifest(path, ManifestOptions(**options), wanted)
        rows = PackedRows(manifest, None)
    except ValueError as error:
        assert type(error) is ValueError
        assert path.name in str(error) or "format=" in str(error)
        return None
    assert len(rows) == manifest.tally.rows > len(rows.failed) == manifest.tally.failed.total()
    for row in range(len(rows)):
        source = resolve(rows.source(row), RetryPolicy(retries=0))
        try:
            dict(rows.values(row, {}))
            if is_read:
                source.fetch(0, source.version().size)
        except sureframe.StorageError:
            continue
    return rows


@fuzzed
@given(
    st.sampled_from(HEADERS),
    st.lists(st.sampled_from(WORDS), max_size=40),
    st.sampled_from(["utf-8", "utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"]),
    st.just([]) | EDITS,
    st.sampled_from(["m.csv", "m.json", "m.jsonl"]),
    st.just({}) | st.sampled_from(OPTIONS),
    WANTED,
)
def test_any_text_gives_rows_or_a_named_error(
    tmp_path_factory, header, words, codec, edits, name, options, wanted
):
    data = edited((header + "".join(words)).encode(codec, "replace"), edits)
    check(write(tmp_path_factory.getbasetemp() / name, data), options, wanted, is_read=False)


FIELDS = {"name": (0, 100), "size": (124, 12), "type": (156, 1), "link": (157, 100), "sparse": (386, 110)}
VALUES = [
    b"0.mp4",
    b"1.cls",
    b"",
    b"\xff" * 12,
    b"\x80" + b"\x7f" * 11,
    b"7" * 11,
    b"1000",
    *b"1 2 5 L K S x g D".split(),
]


@fuzzed
@given(
    st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
    st.lists(
        st.tuples(st.integers(0, 9), st.sampled_from(list(FIELDS)), st.sampled_from(VALUES)), max_size=4
    ),
    st.sampled_from(
        [b"", b"11 size=-5\n", b"23 GNU.sparse.map=0,99\n", b"22 GNU.sparse.major=1\n22 GNU.sparse.minor=0\n"]
    ),
    EDITS,
    st.none() | EDITS,
    WANTED,
)
def test_any_tar_gives_rows_or_a_named_error(
    tmp_path_factory, format, fields, text, edits, gzip_edits, wanted
):
    keys = ["0", "1", "é" * 60]
    parts = [("txt", text), ("mp4", b"v" * 600), ("cls", b"1")]
    data = bytearray(
        tar_bytes([(f"{key}.{kind}", part) for key in keys for kind, part in parts], format=format)
    )
    headers = [at for at in range(0, len(data), 512) if data[at + 257 : at + 262] == b"ustar"]
    for number, field, value in fields:
        at = headers[number]
        start, length = FIELDS[field]
        data[at + start : at + start + length] = value.ljust(length, b"\0")[:length]
        data[at + 148 : at + 156] = b"%06o\0 " % tarfile.calc_chksums(data[at : at + 512])[0]
    data = edited(bytes(data), edits)
    if gzip_edits is not None:
        data = edited(gzip.compress(data, 1, mtime=0), gzip_edits)
    check(write(tmp_path_factory.getbasetemp() / "s.tar", data), {}, wanted)


@fuzzed
@given(EDITS, WANTED)
def test_any_parquet_file_gives_rows_or_a_named_error(tmp_path_factory, edits, wanted):
    path = tmp_path_factory.getbasetemp() / "a.parquet"
    table = pyarrow.table({"video": [b"a", None, b"c"], "label": [0, 1, 2], "txt": ["x", "y", None]})
    pyarrow.parquet.write_table(table, path, row_group_size=2, store_schema=False)
    check(write(path, edited(path.read_bytes(), edits)), {}, wanted)


def test_input_past_a_limit_is_refused_within_a_cap_on_memory_and_time(tmp_path):
    one = tar_bytes([("a.mp4", b"video")])
    write(tmp_path / "negative.tar", with_size(one, "a.mp4", -512))
    write(tmp_path / "huge.tar", with_size(one, "a.mp4", 1 << 40))
    write(tmp_path / "huge.tgz", gzip.compress(with_size(one, "a.mp4", 1 << 40)))
    write(tmp_path / "name.tar", long_name_header())
    write(tmp_path / "sidecar.tgz", tar_bytes([("a.mp4", b""), ("a.cls", b"1" * (17 << 20))], "w:gz"))
    with write(tmp_path / "zeros.tar", b"").open("r+b") as file:
        file.truncate(1 << 36)
    write(tmp_path / "deep.json", b"[" * 1_000_000)
    write(tmp_path / "line.csv", b"a" * (65 << 20))
    write(tmp_path / "quotes.csv", b"path,label\n" + b'a","b\n' * 20_000)
    write(tmp_path / "digits.csv", b"path,label\na.mp4,1\nb.mp4," + b"1" * 1_000_000 + b"x\n")
    write(tmp_path / "wide.csv", b"path" + b",c" * 50_000 + b"\n" + b"," * 50_000 + b"1\n")
    write(tmp_path.joinpath("deep", *"d" * 101, "a.mp4"), b"")
    expected = {
        "negative.tar": "negative size",
        "huge.tar": "cut off",
        "huge.tgz": "limit of 2 GiB",
        "name.tar": "limit of 256 KiB",
        "sidecar.tgz": "limit of 16 MiB",
        "zeros.tar": "limit of 1 GiB",
        "deep.json": "limit of 100 levels",
        "line.csv": "limit of 67,108,864 characters",
        "quotes.csv": "too many quotes",
        "digits.csv": "is a name, but others are numbers",
        "wide.csv": "the path is empty",
        "deep": "limit of 100",
        "s-{0..9999999999}.tar": "limit of 1,000,000",
        "{a,{0..9999}{0..9999}}{b,c}.tar": "limit of 1,000,000",
        "{a," * 21 + "}" * 21 + ".tar": "limit of 20",
    }
    code = """
        import resource
        from sureframe.manifests.labels import number_labels
        from sureframe.manifests.manifest import Manifest, ManifestOptions
        held = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_DATA, (held + (512 << 20),) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
        for name in sys.argv[1:]:
            try:
                manifest = Manifest(name, ManifestOptions())
                labels = {row.label: manifest.where(row) for row in manifest if row.label}
                print(number_labels(labels, None, are_names=False))
            except ValueError as error:
                print(error)
    """
    messages = run(python(code, *(tmp_path / name for name in expected))).stdout.splitlines()
    for (name, says), message in zip(expected.items(), messages, strict=True):
        assert name in message
        assert says in message


def long_name_header():
    header = tarfile.TarInfo("././@LongLink")
    header.type = tarfile.GNUTYPE_LONGNAME
    header.size = 1 << 40
    return header.tobuf(tarfile.GNU_FORMAT)
