"""Streams from the real webdataset and Hugging Face's datasets give the right clips, and resume exactly."""

import functools
import gc
import io
import itertools
import json
import threading
import zipfile

import datasets
import pytest
import torch
import webdataset
from datasets.distributed import split_dataset_by_node
from thread_ranks import on_ranks
from torch.utils.data import DataLoader

import sureframe
from sureframe import FailureBudgetExceeded, VideoLoader, VideoStream, Window

import numbered
from sounds import with_sound
from truth import eventually, shown, write, write_tar

SIZE = (16, 64)
USUAL = {"size": SIZE, "isolate": False, "backends": "pyav"}
COLUMNS = ["video", "label"]
BAD = (3, 4, 10)
GOOD = [row for row in range(16) if row not in BAD]


@functools.cache
def video(row):
    if row in BAD:
        return b"<html>%d" % row
    return numbered.encode(frames=20, clip=row, size=SIZE, options={"qp": "0"})


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """Row 10 has lost its video."""
    folder = tmp_path_factory.mktemp("shards")
    for shard in range(2):
        members = {}
        for row in range(8 * shard, 8 * shard + 8):
            if row != 10:
                members[f"{row}.mp4"] = video(row)
            members[f"{row}.cls"] = b"%d" % row
            members[f"{row}.json"] = json.dumps({"caption": f"é{row}"}).encode()
        write_tar(folder / f"s-{shard}.tar", members)
    return [str(folder / f"s-{shard}.tar") for shard in range(2)]


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    features = datasets.Features({"video": datasets.Video(), "label": datasets.Value("int64")})
    for number, rows in enumerate((range(10), range(10, 16))):
        cells = [{"bytes": video(row), "path": f"clip{row}.mp4"} for row in rows]
        table = datasets.Dataset.from_dict({"video": cells, "label": list(rows)}, features)
        table.to_parquet(folder / f"{number}.parquet", batch_size=3)
    return lambda: datasets.IterableDataset.from_parquet(sorted(map(str, folder.glob("*.parquet"))))


def served(batches):
    """The label of each good row, which its frames must show."""
    labels = []
    for batch in batches:
        for label, frames, indices in zip(
            *(batch[name][batch.ok] for name in ("labels", "frames", "indices")), strict=True
        ):
            assert shown(frames) == [(index, int(label)) for index in indices.tolist()]
            labels.append(int(label))
    return labels


def described(batches):
    return [(batch.ids.tolist(), batch.labels.tolist(), batch.indices.tolist()) for batch in batches]


@pytest.mark.parametrize("decodes", [False, True])
def test_webdatasets_bad_rows_are_skipped_and_quarantined_under_their_own_names(shards, tmp_path, decodes):
    rows = webdataset.WebDataset(shards, shardshuffle=False)
    if decodes:
        rows = rows.decode()
    options = {"columns": ["json.caption", "__url__"], "quarantine": tmp_path, "size": SIZE, "workers": 1}
    with VideoLoader(VideoStream(rows, Window(2), **options), 4, max_failures=0.25) as loader:
        batches = list(loader)
    assert (served(batches), [len(batch) for batch in batches]) == (GOOD, [4, 4, 4, 1])
    assert [text for batch in batches for text in batch["json.caption"]] == [f"é{row}" for row in GOOD]
    assert (batches[0]["__url__"], batches[0].sources[0]) == ([shards[0]] * 4, f"tar://0.mp4::{shards[0]}")
    quarantined = {entry.source for entry in sureframe.Quarantine(tmp_path).entries()}
    assert quarantined == {f"tar://{row}.mp4::{shards[0]}" for row in (3, 4)}
    assert loader.summary["failures"] == {"not_video": 2, "bad_row": 1}


def test_webdatasets_pairs_need_no_decoding(shards):
    rows = webdataset.WebDataset(shards[:1], shardshuffle=False).to_tuple("mp4", "cls")
    assert served(VideoLoader(VideoStream(rows, 1, **USUAL), 4, max_failures=1)) == GOOD[:6]


def test_rows_may_close_or_refill_what_held_their_video(tmp_path):
    def rows():
        buffer = bytearray()
        with zipfile.ZipFile(io.BytesIO(), "w") as archive:
            for row in GOOD[:6]:
                archive.writestr(f"{row}.mp4", video(row))
                with archive.open(f"{row}.mp4") as member:
                    yield {"video": member, "label": row}
                with write(tmp_path / f"{row}.mp4", video(row)).open("rb") as file:
                    yield sureframe.Named(file, f"file {row}"), row
                buffer[:] = video(row)
                yield {"__key__": str(row), "mp4": buffer, "cls": row}

    assert served(VideoLoader(VideoStream(rows(), 1, **USUAL), 6, max_failures=0)) == sorted(GOOD[:6] * 3)


def test_a_pipes_command_stays_out_of_names(shards):
    rows = webdataset.WebDataset([f"pipe:TOKEN=secret cat {shards[0]}"], shardshuffle=False)
    assert next(iter(VideoStream(rows, 1, **USUAL)))["source"] == f"tar://0.mp4::{shards[0]}"


@pytest.mark.parametrize("repeats", [1, 3])
@pytest.mark.parametrize("kind", ["hugging face", "list"])
def test_resuming_at_any_step_loses_and_repeats_no_row(tables, kind, repeats):
    def loader(batch_size=2):
        rows = tables() if kind == "hugging face" else [(video(row), row) for row in range(16)]
        return VideoLoader(VideoStream(rows, Window(2), **USUAL), batch_size, max_failures=1, repeats=repeats)

    first = loader()
    first.set_epoch(1)
    whole = []
    states = []
    for batch in first:
        whole.append(batch)
        states.append(json.loads(json.dumps(first.state_dict())))
        assert len(set(batch.ids.tolist())) == len(batch)
    assert sorted(served(whole)) == sorted(GOOD * repeats)
    for step in range(0, len(whole), 2 * repeats):
        resumed = loader()
        resumed.load_state_dict(states[step])
        assert described(resumed) == described(whole[step + 1 :])
        assert resumed.state_dict()["failures"] == first.state_dict()["failures"]
    resumed = loader(batch_size=3)
    resumed.load_state_dict(states[2])
    assert sorted(served(whole[:3]) + served(resumed)) == sorted(GOOD * repeats)
    resumed.set_epoch(1)
    assert sorted(served(resumed)) == sorted(GOOD * repeats)


@pytest.mark.parametrize("repeats", [1, 2])
def test_a_shuffle_buffers_rows_survive_two_resumes(tables, repeats, caplog):
    def loader(state=None, seed=0):
        rows = tables().shuffle(seed=seed, buffer_size=8, max_buffer_input_shards=1).select_columns(COLUMNS)
        made = VideoLoader(VideoStream(rows, Window(2), **USUAL), 2, max_failures=1, repeats=repeats)
        if state is not None:
            made.load_state_dict(json.loads(json.dumps(state)))
        return made

    state = None
    batches = []
    for steps in (2, 3, None):
        resumed = loader(state)
        batches += itertools.islice(resumed, steps)
        before = state
        state = resumed.state_dict()
    assert sorted(served(batches)) == sorted(GOOD * repeats)
    assert "stream_replayed" in caplog.text
    with pytest.raises(ValueError, match="starts with another row"):
        list(loader(before, seed=1))


class Unloadable:
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter([(video(row), row) for row in self.rows])

    def state_dict(self):
        return {"shard": self.rows[0]}

    def load_state_dict(self, state):
        if state["shard"]:
            raise OSError("the shard is gone")


def test_a_state_that_one_ranks_rows_cant_load_raises_on_all():
    def job(rank):
        loader = VideoLoader(VideoStream(Unloadable([rank] * 3), 1, **USUAL))
        next(iter(loader))
        loader.load_state_dict(loader.state_dict())
        with pytest.raises((OSError, RuntimeError), match="the shard is gone"):
            next(iter(loader))

    on_ranks(2, job)


def test_rows_whose_state_needs_arguments_are_read_as_having_none():
    class Mosaic(Unloadable):
        def state_dict(self, num_samples, from_beginning):
            return {}

    assert served(VideoLoader(VideoStream(Mosaic([0, 1]), 1, **USUAL))) == [0, 1]


def test_a_rank_with_only_bad_rows_ends_the_pass_with_a_warning(caplog):
    def job(rank):
        rows = [video(row) for row in (GOOD, BAD)[rank]]
        return list(VideoLoader(VideoStream(rows, 1, **USUAL), 2, max_failures=1))

    assert on_ranks(2, job) == [[], []]
    assert "stream_empty" in caplog.text


def test_ranks_stop_together_and_each_resumes_its_own_rows(tables):
    def job(rank):
        def loader():
            return VideoLoader(
                VideoStream(split_dataset_by_node(tables(), rank, 2), Window(2), **USUAL), 2, max_failures=1
            )

        first = loader()
        batches = iter(first)
        done = [next(batches)]
        state = first.state_dict()
        rest = list(batches)
        resumed = loader()
        resumed.load_state_dict(state)
        assert described(resumed) == described(rest)
        return served(done + rest), state

    (labels, state), (others, same) = on_ranks(2, job)
    assert (labels, others, state) == ([0, 1, 2, 5, 6, 7], [11, 12, 13, 14, 15], same)
    with pytest.raises(ValueError, match="on 1 ranks"):
        VideoLoader(VideoStream(tables(), 1, **USUAL)).load_state_dict(state)


def test_ranks_with_the_same_rows_are_told_to_shard(tables):
    def job(rank):
        with pytest.raises(ValueError, match="split_dataset_by_node"):
            next(iter(VideoLoader(VideoStream(tables(), 1, **USUAL), 2)))

    on_ranks(2, job)


def test_rows_with_no_state_start_again_with_a_warning(shards, caplog):
    loader = VideoLoader(
        VideoStream(webdataset.WebDataset(shards, shardshuffle=False), 1, **USUAL), 4, max_failures=1
    )
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    assert served(loader) == GOOD
    assert "stream_restarted" in caplog.text


def test_each_pass_is_a_new_epoch_for_the_draws_and_the_rows(tables):
    rows = tables().shuffle(seed=0, buffer_size=16, max_buffer_input_shards=1)
    loader = VideoLoader(VideoStream(rows, Window(2), seed=0, **USUAL), 4, max_failures=1)
    passes = [list(loader), list(loader)]
    rows.set_epoch(0)
    assert described(loader) == described(passes[0])
    assert served(passes[0]) != served(passes[1]) and sorted(served(passes[1])) == GOOD


def test_bad_rows_can_be_masked_or_raised_and_the_last_batch_dropped():
    rows = [(video(row), row) for row in range(7)]
    masked = list(
        VideoLoader(VideoStream(rows, 2, **USUAL), 3, drop_last=True, on_error="mask", max_failures=1)
    )
    assert [batch.labels.tolist() for batch in masked] == [[0, 1, 2], [-100, -100, 5]]
    batches = iter(VideoLoader(VideoStream(rows, 2, on_error="raise", **USUAL), 3))
    assert served([next(batches)]) == [0, 1, 2]
    with pytest.raises(sureframe.VideoError):
        next(batches)


def test_an_endless_or_short_stream_of_bad_rows_is_over_its_budget():
    endless = ({"video": video(0), "label": "cat"} for _ in itertools.count())
    with pytest.raises(FailureBudgetExceeded, match="give classes="):
        next(iter(VideoLoader(VideoStream(endless, 1, **USUAL), 2)))
    with pytest.raises(FailureBudgetExceeded):
        list(VideoStream([b"", b"x"], 1, **USUAL))


def test_the_sources_error_comes_after_its_rows_and_a_used_up_iterator_is_refused():
    def rows():
        yield from [(video(row), row) for row in range(2)]
        raise OSError("the shard is gone")

    loader = VideoLoader(VideoStream(rows(), 1, **USUAL))
    batches = iter(loader)
    assert served([next(batches), next(batches)]) == [0, 1]
    with pytest.raises(OSError, match="the shard is gone"):
        next(batches)
    with pytest.raises(ValueError, match="used up"):
        list(loader)


def test_reading_ahead_is_bounded_and_ends_with_the_pass():
    count = itertools.count()
    batches = iter(VideoLoader(VideoStream((video(0) for _ in count), 1, **USUAL), 2, prefetch=2))
    next(batches)
    batches.close()
    eventually(lambda: "sureframe-stream" not in [thread.name for thread in threading.enumerate()])
    assert 2 <= next(count) <= 9


def test_a_new_pass_takes_over_from_one_that_is_still_held():
    loader = VideoLoader(VideoStream([(video(0), 0)] * 40, 1, **USUAL), prefetch=1)
    held = iter(loader)
    next(held)
    assert next(iter(loader)).ids.tolist() == [0]
    with pytest.raises(RuntimeError, match="a later pass"):
        list(held)


def test_rows_have_paths_spans_classes_and_columns_as_in_a_dataset(tmp_path):
    write(tmp_path / "a.mp4", with_sound("mp4", "aac"))
    rows = [{"file": "a.mp4", "kind": "dog", "from": 1.0, "to": 2.0, "count": 3, "note": "x"}]
    options = {"root": tmp_path, "path": "file", "label": "kind", "start": "from", "end": "to", **USUAL}
    options |= {
        "classes": ["cat", "dog"],
        "columns": ["note"],
        "audio": 8000,
        "transform": torch.Tensor.float,
    }
    (item,) = VideoStream(rows, lambda info, row: row["count"], **options)
    expected = sureframe.VideoDataset(rows, lambda info, row: row["count"], **options)[0]
    assert {name: (type(value), repr(value)) for name, value in item.items()} == {
        name: (type(value), repr(value)) for name, value in expected.items()
    }


@pytest.mark.parametrize("kind", ["webdataset", "list"])
def test_a_plain_dataloaders_workers_serve_each_row_once(shards, kind):
    rows = [(video(row), row) for row in range(16)]
    if kind == "webdataset":
        rows = webdataset.WebDataset(shards, shardshuffle=False)
    gc.collect()  # A forked child would hang if it freed one of PyAV's filter graphs, whose threads it lacks.
    batches = list(DataLoader(VideoStream(rows, 2, **USUAL), batch_size=3, num_workers=2))
    assert sorted(label for batch in batches for label in batch["label"].tolist()) == GOOD
    assert shown(batches[0]["frames"][0]) == [(0, 0), (19, 0)]


def test_what_a_stream_cant_do_is_refused():
    with pytest.raises(ValueError, match="A VideoDataset takes a path"):
        VideoStream("s-{0..9}.tar", 1)
    with pytest.raises(ValueError, match="come in their own order"):
        VideoLoader(VideoStream([], 1), shuffle=True)
    with pytest.raises(TypeError, match="no len"):
        len(VideoLoader(VideoStream([], 1)))
