"""A large ledger is read through what is derived from it, and gives the answers that its lines give."""

import json
import os
import random
import shutil
import time

import pytest

import sureframe
from sureframe.ledger import folder as folder_module
from sureframe.ledger import lines
from sureframe.ledger.entry import Entry
from sureframe.ledger.journal import Journal


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(lines, "_FEWEST_UNSAVED", 8)
    monkeypatch.setattr(folder_module, "_LONGEST_UNSEEN", 1000)


@pytest.fixture
def parsed(monkeypatch):
    """A list that grows by one for each line that is read in sequence."""
    calls, lines_in = [], Journal.lines_in
    monkeypatch.setattr(
        Journal, "lines_in", lambda *args: (calls.append(1) or one for one in lines_in(*args))
    )
    return calls


def append_line(folder, writer, source, message="", when=1.0, **fields):
    """Append a line and touch the folder, as another process does."""
    record = {
        "version": 1,
        "source": source,
        "status": "quarantined",
        "message": message,
        "time": when,
        **fields,
    }
    with open(folder / f"ledger-{writer}.jsonl", "a") as file:
        file.write(json.dumps(record) + "\n")
    os.utime(folder)


def by_the_lines(folder):
    records = (
        json.loads(line) for path in folder.glob("ledger-*.jsonl") for line in path.read_text().splitlines()
    )
    return {
        record["source"]: record["message"] for record in sorted(records, key=lambda record: record["time"])
    }


def by_the_ledger(ledger):
    return {entry.source: entry.message for entry in ledger.entries(None)}


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "q").mkdir()
    for number in range(100):
        append_line(folder, number % 10, f"/{number}", f"m{number}")
    assert sureframe.Quarantine(folder).latest("/7").message == "m7"
    return folder


def test_a_second_process_parses_only_the_lines_added_since(folder, parsed):
    append_line(folder, 3, "/7", "later", when=2)
    append_line(folder, 3, "/8", "earlier", when=0)
    ledger = sureframe.Quarantine(folder)
    assert [ledger.latest(f"/{number}").message for number in (7, 8, 99)] == ["later", "m8", "m99"]
    assert (ledger.latest("/100"), len(parsed)) == (None, 2)


def test_many_files_are_looked_at_only_every_few_seconds(folder, monkeypatch):
    monkeypatch.setattr(folder_module, "_FEW_FILES", 2)
    reader = sureframe.Quarantine(folder)
    assert reader.latest("/new") is None
    sureframe.Quarantine(folder).record(Entry(source="/new", status="quarantined"))
    assert reader.latest("/new") is None
    monkeypatch.setattr(time, "monotonic", lambda now=time.monotonic: now() + 2000)
    assert reader.latest("/new").status == "quarantined"
    sureframe.Quarantine(folder).record(Entry(source="/newer", status="quarantined"))
    assert reader.release("/newer"), "a release looks at once"


@pytest.mark.parametrize("seed", range(4))
def test_readers_agree_with_the_lines_whoever_writes_and_whatever_is_deleted(folder, seed):
    rng = random.Random(seed)
    ledgers = [sureframe.Quarantine(folder) for _ in range(3)]
    for step in range(80):
        source, action = f"/{rng.randrange(130)}\udcff"[: rng.choice([4, 9])], rng.random()
        if action < 0.45:
            rng.choice(ledgers).record(Entry(source=source, status="degraded", message=str(step)))
        elif action < 0.9:
            when = rng.choice([time.time(), 2 + rng.random()])
            append_line(folder, rng.randrange(14), source, str(step), when)
        elif action < 0.95:
            ledgers[rng.randrange(3)] = sureframe.Quarantine(folder)
        else:
            shutil.rmtree(folder / "ledger-index", ignore_errors=True)
        if rng.random() < 0.5:
            expected, reader = by_the_lines(folder), rng.choice(ledgers)
            assert {name: reader.latest(name).message for name in expected} == expected
    assert [by_the_ledger(ledger) for ledger in ledgers] == [by_the_lines(folder)] * 3


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: b"",
        lambda data: data[:-9],
        lambda data: data[:5000] + bytes(3000) + data[8000:],
        lambda data: data.replace(b"ledger-3", b"ledger-4"),
    ],
    ids=["empty", "torn", "zeroed", "header"],
)
def test_a_damaged_snapshot_is_rebuilt(folder, spoil, parsed):
    (snapshot,) = folder.glob("*/*.sqlite3")
    snapshot.write_bytes(spoil(snapshot.read_bytes()))
    for _ in range(2):
        assert by_the_ledger(sureframe.Quarantine(folder)) == by_the_lines(folder)
    assert (len(parsed), len(list(folder.glob("*/*.sqlite3")))) == (100, 1)


@pytest.mark.parametrize(
    "edit",
    [
        lambda path: path.unlink(),
        lambda path: path.write_text(path.read_text().partition("\n")[2]),
        lambda path: path.write_text(path.read_text().replace('"/13"', '"/ab"')),
        lambda path: path.write_text(path.read_text().replace('"/13"', '"/moved/13"')),
    ],
    ids=["deleted", "shorter", "same size", "longer"],
)
def test_a_ledger_edited_by_hand_is_read_as_it_now_is(folder, edit):
    running = sureframe.Quarantine(folder)
    running.latest("/13")
    edit(folder / "ledger-3.jsonl")
    expected = by_the_lines(folder)
    assert {name: sureframe.Quarantine(folder).latest(name).message for name in expected} == expected
    assert by_the_ledger(running) == expected


def test_a_copy_of_the_folder_keeps_its_snapshot(folder, tmp_path, parsed):
    shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copyfile)
    assert (by_the_ledger(sureframe.Quarantine(tmp_path / "copy")), parsed) == (by_the_lines(folder), [])


def test_a_folder_that_takes_nothing_derived_is_still_read_and_written(folder):
    shutil.rmtree(folder / "ledger-index")
    (folder / "ledger-index").touch()
    reader = sureframe.Quarantine(folder)
    assert reader.latest("/7").message == "m7"
    sureframe.Quarantine(folder).record(Entry(source="/7", status="degraded", message="new"))
    assert reader.latest("/7").message == "new"


def test_a_line_that_left_the_folders_mtime_alone_is_found_by_the_next_full_look(folder, monkeypatch):
    reader, then = sureframe.Quarantine(folder), folder.stat()
    reader.latest("/new")
    append_line(folder, 0, "/new")
    os.utime(folder, ns=(then.st_atime_ns, then.st_mtime_ns))
    monkeypatch.setattr(time, "monotonic", lambda now=time.monotonic: now() + 2000)
    assert reader.latest("/new") is not None


def test_a_line_of_a_later_version_is_warned_of_though_a_snapshot_covers_it(folder, events):
    for number in range(10):
        append_line(folder, 0, f"/more/{number}", version=1 if number else 99)
    assert [len(sureframe.Quarantine(folder).entries()) for _ in range(2)] == [109, 109]
    assert len(events("newer_format_skipped")) == 2
