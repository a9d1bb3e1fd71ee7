"""A loader state that a release saved resumes with the same rows."""

import json
from collections import Counter
from pathlib import Path

import pytest
from stored_states.write import LOADERS, dataset, described
from thread_ranks import on_ranks

import sureframe

TESTS = Path(__file__).parents[1]
STORED = json.loads((TESTS / "stored_states" / "0.2.0.json").read_text())


def rows_of(batches):
    """For each place: the row that was drawn, the row that was served, and its frames unless it is a replacement.

    A replacement now has draws of its own, and no longer repeats that row's window.
    """
    places = [zip(batch["ids"], batch["replaced"], batch["indices"], strict=True) for batch in batches]
    return [
        [
            (row, row, frames) if instead_of < 0 else (instead_of, row, None)
            for row, instead_of, frames in batch
        ]
        for batch in places
    ]


def test_a_state_of_the_first_release_resumes():
    state, rest = (
        json.loads((TESTS / "stored" / "0.1.0" / f"loader_{name}.json").read_text())
        for name in ("state", "rest")
    )
    loader = LOADERS["bad files"]()
    loader.load_state_dict(state)
    assert rows_of(described(loader)) == rows_of(rest) != []


@pytest.mark.parametrize("name", STORED)
def test_a_state_of_the_second_release_resumes(name):
    loader = LOADERS[name]()
    loader.load_state_dict(STORED[name]["state"])
    loader.set_epoch(2)
    found = rows_of(described(loader))
    expected = rows_of(STORED[name]["rest"])
    if name == "sampler, bad files":
        # Under a sampler, that release chose replacements in another way.
        found, expected = ([[place[::2] for place in batch] for batch in one] for one in (found, expected))
    assert found == expected != []


@pytest.mark.parametrize("name", ["first release", *(name for name in STORED if name != "no seed")])
def test_a_released_state_resumes_on_more_ranks(name):
    """The loader with no seed has drop_last, and too few rows left for two ranks."""
    stored = STORED.get(name) or {
        part: json.loads((TESTS / "stored" / "0.1.0" / f"loader_{part}.json").read_text())
        for part in ("state", "rest")
    }

    def job(rank):
        loader = LOADERS.get(name, LOADERS["bad files"])()
        loader.load_state_dict(stored["state"])
        return rows_of(described(loader))

    found = Counter(row for rank in on_ranks(2, job) for batch in rank for row, _, _ in batch if row >= 0)
    owed = Counter(row for batch in rows_of(stored["rest"]) for row, _, _ in batch)
    assert not owed - found
    assert (found - owed).total() <= max(map(len, rows_of(stored["rest"])))  # These even out the ranks.


@pytest.mark.parametrize(("name", "steps"), [("default seed", 0), ("bad files", 0), ("no seed", 2)])
def test_an_old_state_from_after_the_last_batch_goes_on_as_it_did(name, steps):
    loader = LOADERS[name]()
    loader.load_state_dict(STORED[name]["last state"])
    assert len(list(loader)) == steps
    assert len(list(loader)) == len(loader)


@pytest.mark.parametrize(
    "change", [{"version": 4}, {"version": None}, {"schedule": {}}, {"order": [["x"], []]}]
)
def test_a_state_that_cant_be_read_is_refused(change):
    loader = sureframe.VideoLoader(dataset())
    with pytest.raises(ValueError, match="the state is"):
        loader.load_state_dict(loader.state_dict() | change)
