"""Two real gloo ranks take the same steps, and stop together, whatever fails."""

import json
from pathlib import Path

import pytest

from truth import GOOD, class_folders, torchrun


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = class_folders(tmp_path_factory.mktemp("data"), 7)
    torchrun(
        Path(__file__).parents[1] / "support" / "distributed_job.py", folder, GOOD / "vp9_two_frames.webm"
    )
    found = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
    return {name: [rank[name] for rank in found] for name in found[0]}


def test_every_rank_takes_the_same_steps_and_meets_the_same_end(ranks):
    for name, (first, second) in ranks.items():
        assert len(first["ids"]) == len(second["ids"]), name
        assert first["error"] or len(first["ids"]) == first["length"]
        assert first["summary"] == second["summary"]


def test_with_all_the_bad_files_on_one_rank_padding_is_masked(ranks):
    first, second = ranks["masked"]
    assert (first["ids"], second["ids"]) == ([[0, 2], [4, 6], [8]], [[1, 3], [5, 7], [-1]])
    assert second["ok"] == [[False, False], [False, False], [False]]
    assert (first["summary"]["samples"], first["summary"]["quarantined"]) == ({"pyav": 5}, 4)


def test_shards_cover_the_dataset_and_training_has_no_padding(ranks):
    ids = [row for rank in ranks["replaced"] for batch in rank["ids"] for row in batch]
    oks = [ok for rank in ranks["replaced"] for batch in rank["ok"] for ok in batch]
    assert (set(ids), oks) == (set(range(7)), [True] * 10)
    assert [rank["ok"] for rank in ranks["nine_rows"]] == [[[True] * 4, [True]]] * 2
    assert ranks["nine_rows"][1]["ids"][1] == ranks["nine_rows"][0]["ids"][0][:1]
    assert [rank["ids"] for rank in ranks["buckets"]] == [[[4, 5], [0, 1, 2]], [[3], [4, 5]]]
    assert len({row for rank in ranks["dropped"] for batch in rank["ids"] for row in batch} - {-1}) == 4


def test_the_budget_is_judged_over_all_ranks(ranks):
    assert [rank["error"] for rank in ranks["over_budget"]] == ["FailureBudgetExceeded"] * 2
    assert [rank["error"] for rank in ranks["within_budget"]] == [None, None]


def test_one_ranks_error_is_raised_on_all(ranks):
    assert [rank["error"] for rank in ranks["raised"]] == ["VideoError"] * 2
    assert [rank["error"] for rank in ranks["mistake"]] == ["RuntimeError", "IndexError"]


@pytest.mark.parametrize(("name", "values"), [("rows", (6, 7)), ("seed", (0, 1)), ("batch_size", (2, 3))])
def test_ranks_that_differ_all_raise_before_the_first_batch(ranks, name, values):
    for rank in ranks[name]:
        assert (rank["error"], rank["ids"]) == ("ValueError", [])
        assert f"{name} ({values[0]} on rank 0, {values[1]} on rank 1)" in rank["message"]


@pytest.mark.parametrize("name", ["row_order", "labels", "subsets"])
def test_ranks_with_equally_many_rows_that_differ_all_raise_before_the_first_batch(ranks, name):
    for rank in ranks[name]:
        assert (rank["error"], rank["ids"]) == ("ValueError", [])
        assert "differ in the rows' names, labels or order" in rank["message"]


def test_the_loaders_group_waits_as_long_as_the_jobs(ranks):
    assert [rank["hours"] for rank in ranks["masked"]] == [3, 3]


def test_a_samplers_rows_are_sharded_once(ranks):
    def ids(name):
        return [rank["ids"] for rank in ranks[name]]

    assert ids("sharded") == [[[0, 2], [4, 6]], [[1, 3], [5, -1]]]
    assert sorted(row >= 0 for rank in ids("weighted") for batch in rank for row in batch) == [True] * 10
    assert {row for rank in ids("unseeded") for batch in rank for row in batch} == set(range(7))
    assert ids("batches") == [[[0, 1, 2], [4, 5]], [[3], [-1]]]
    assert [rank["error"] for rank in ranks["bad_sampler"]] == ["IndexError"] * 2
    assert all("different rows" in rank["message"] for rank in ranks["sharded_unseen"])


def test_each_process_group_gets_all_the_rows(ranks):
    assert [rank["alone"] for rank in ranks["masked"]] == [[[0, 1], [2, 3], [4, 5], [6]]] * 2
