"""What holds for any rows, bad files, subsets, samplers, ranks, batch size and drop_last.

The ranks here are threads, so that hundreds of cases are quick. test_distributed.py has real ones.
"""

import functools
import itertools
import json
import random
from collections import Counter
from dataclasses import dataclass, replace

from hypothesis import given, settings
from hypothesis import strategies as st
from thread_ranks import on_ranks
from torch.utils.data import ConcatDataset, DistributedSampler, Subset, WeightedRandomSampler

from sureframe import VideoDataset, VideoLoader, Window

import numbered
from truth import shown

SIZE = (16, 64)
BAD_FILES = (b"<html>", b"", "/no/such/video.mp4")
SEQUENTIAL = ("in order", "own sequential", "distributed in order", "buckets in order")
RANDOM = ("shuffle", "own random", "distributed", "buckets", "weighted")


@functools.cache
def video(row):
    return numbered.encode(frames=12, gop=3, clip=row, size=SIZE, options={"qp": "0"})


class Shuffling:
    """A sampler of the user's own, of which the loader knows nothing. It is never sequential by chance."""

    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        others = random.sample(range(self.rows - 1), self.rows - 1)
        return iter([self.rows - 1, *others])

    def __len__(self):
        return self.rows


class Counting(Shuffling):
    def __iter__(self):
        return iter(range(self.rows))


@dataclass(frozen=True)
class Case:
    rows: int
    bad: frozenset
    first_member: int
    """How many of the rows are in the first of two concatenated datasets."""
    subset: tuple
    order: str
    on_error: str | None
    ranks: int
    batch_size: int
    drop_last: bool
    seed: int | None
    repeats: int = 1

    @property
    def is_training(self):
        return self.on_error == "replace" or (self.on_error is None and self.order in RANDOM)

    @property
    def buckets(self):
        """Batches of positions in the subset. Out of order, each holds only odd or only even rows."""
        positions = range(len(self.subset))
        groups = [positions]
        if self.order == "buckets":
            groups = [[place for place in positions[::-1] if self.subset[place] % 2 == odd] for odd in (0, 1)]
            groups.sort(reverse=True)
        starts = [(group, start) for group in groups for start in range(0, len(group), self.batch_size)]
        return [list(group[start : start + self.batch_size]) for group, start in starts]

    def loader(self, rank):
        rows = [
            {"video": BAD_FILES[row % 3] if row in self.bad else video(row), "label": row, "note": f"n{row}"}
            for row in range(self.rows)
        ]
        options = {"size": SIZE, "columns": ["note"], "seed": self.seed, "isolate": False, "backends": "pyav"}
        parts = [part for part in (rows[: self.first_member], rows[self.first_member :]) if part]
        dataset = Subset(
            ConcatDataset([VideoDataset(part, Window(2), **options) for part in parts]), self.subset
        )
        count = len(self.subset)
        order = {
            "in order": {},
            "shuffle": {"shuffle": True},
            "own sequential": {"sampler": Counting(count)},
            "own random": {"sampler": Shuffling(count)},
            "weighted": {"sampler": WeightedRandomSampler(range(1, count + 1), count + 2)},
            "distributed": {"sampler": DistributedSampler(dataset, self.ranks, rank)},
            "distributed in order": {"sampler": DistributedSampler(dataset, self.ranks, rank, shuffle=False)},
        }.get(self.order)
        if order is None:
            order = {"batch_sampler": self.buckets}
        else:
            order |= {"batch_size": self.batch_size, "drop_last": self.drop_last}
        return VideoLoader(dataset, on_error=self.on_error, max_failures=1, repeats=self.repeats, **order)


@st.composite
def cases(draw):
    rows = draw(st.integers(2, 10))
    subset = draw(st.permutations(range(rows)))[: draw(st.integers(2, rows))]
    order = draw(st.sampled_from(RANDOM + SEQUENTIAL))
    return Case(
        rows=rows,
        bad=draw(st.frozensets(st.integers(0, rows - 1))),
        first_member=draw(st.integers(1, rows)),
        subset=tuple(subset),
        order=order,
        on_error=draw(st.sampled_from([None, None, "replace" if order == "weighted" else "mask", "replace"])),
        ranks=draw(st.integers(1, 3)),
        batch_size=draw(st.integers(1, 4)),
        drop_last=draw(st.booleans()) and "buckets" not in order,
        seed=draw(st.sampled_from([None, 0, 7])),
    )


def described(batches):
    return [
        (batch.ids.tolist(), batch.replaced.tolist(), batch.frames.numpy().tobytes()) for batch in batches
    ]


def asked_for(batch):
    return batch.replaced.where(batch.replaced >= 0, batch.ids).tolist()


def check_that_rows_hold_together(batch):
    for place, row in enumerate(batch.ids.tolist()):
        if batch.ok[place]:
            assert shown(batch.frames[place]) == [(index, row) for index in batch.indices[place].tolist()]
            assert (batch.labels[place], batch.columns["note"][place]) == (row, f"n{row}")
        else:
            assert (batch.labels[place], batch.frames[place].any()) == (-100, False)


def check_evaluation(case, batches):
    asked = [row for batch in batches for row in batch.ids.tolist() if row >= 0]
    served = [row for batch in batches for row in batch.ids[batch.ok].tolist()]
    assert sorted(served) == sorted(set(asked) - case.bad)
    if case.drop_last:
        assert len(asked) > len(case.subset) - case.ranks * case.batch_size
    else:
        assert sorted(asked) == sorted(case.subset)


def check_training(case, batches):
    asked = {row for batch in batches for row in asked_for(batch)}
    if not case.drop_last and case.order != "weighted":
        assert asked == set(case.subset)
    pool = set(case.subset) if case.order in ("in order", "shuffle") else asked
    for batch in batches:
        assert batch.ok.tolist() == [bool(pool - case.bad)] * len(batch)
        in_batch = set(asked_for(batch))
        for row, instead_of in zip(batch.ids.tolist(), batch.replaced.tolist(), strict=True):
            if instead_of < 0:
                continue
            is_first = instead_of < case.first_member
            same_member = {one for one in pool - case.bad if (one < case.first_member) == is_first}
            if "buckets" in case.order:
                best = (same_member & in_batch) or (in_batch - case.bad)
            else:
                best = (same_member - in_batch) or same_member
            assert instead_of in case.bad
            assert row in (best or pool)
        if case.order == "buckets" and batch.ok.all():
            assert len({row % 2 for row in batch.ids.tolist()}) == 1


@settings(max_examples=120)
@given(cases(), st.integers(0, 10))
def test_any_loader_serves_the_right_rows_and_resumes_at_any_step(case, step):
    def job(rank):
        loader = case.loader(rank)
        batches = iter(loader)
        done = list(itertools.islice(batches, min(step, len(loader)) or 1))
        state = json.loads(json.dumps(loader.state_dict()))
        rest = list(batches)
        resumed = case.loader(rank)
        resumed.load_state_dict(state)
        results = [len(loader), done + rest, state, described(rest), described(resumed) if done else []]
        if case.seed is not None and done and step % 2:
            results += [described(loader), described(resumed)]
        return results

    results = on_ranks(case.ranks, job)
    for length, batches, state, *passes in results:
        assert len(batches) == length == results[0][0]
        assert state == results[0][2]
        assert passes[0::2] == passes[1::2]
    batches = [batch for result in results for batch in result[1]]
    for batch in batches:
        assert set(batch.ids.tolist()) <= {*case.subset, -1}
        assert len(batch) == case.batch_size or not case.drop_last
        check_that_rows_hold_together(batch)
    if case.is_training:
        check_training(case, batches)
    else:
        check_evaluation(case, batches)


def draws_of(batches):
    """Each draw: the row that was asked for and, if that was served, its frames."""
    return Counter(
        (row, tuple(indices) if row == served else None)
        for batch in batches
        for row, served, indices in zip(
            asked_for(batch), batch.ids.tolist(), batch.indices.tolist(), strict=True
        )
        if row >= 0
    )


@settings(max_examples=60)
@given(cases(), st.integers(1, 3), st.lists(st.tuples(*[st.integers(1, 3)] * 3), min_size=1, max_size=2))
def test_an_epoch_has_the_same_draws_however_often_its_ranks_and_batch_size_change(case, repeats, changes):
    case = replace(case, seed=3, drop_last=False, repeats=repeats)
    if "distributed" in case.order:
        case = replace(case, on_error="mask")  # In training, the sampler's own repeats depend on the ranks.

    def leg(case, state, steps):
        def job(rank):
            loader = case.loader(rank)
            if state is not None:
                loader.load_state_dict(state)
            return list(itertools.islice(loader, steps)), json.loads(json.dumps(loader.state_dict()))

        results = on_ranks(case.ranks, job)
        assert [(len(batches), saved) for batches, saved in results] == [
            (len(results[0][0]), results[0][1])
        ] * case.ranks
        return [batch for batches, _ in results for batch in batches], results[0][1]

    owed = draws_of(leg(replace(case, ranks=1), None, None)[0])
    batches = []
    state = None
    spare = 0
    now = case
    for steps, ranks, batch_size in [*changes, (None, 1, 1)]:
        found, state = leg(now, state, steps)
        batches += found
        spare += (now.ranks - 1) * 4 * repeats * 2
        if state["step"] == state["steps"]:
            break
        now = replace(now, ranks=ranks, batch_size=now.batch_size if "buckets" in now.order else batch_size)

    for batch in batches:
        check_that_rows_hold_together(batch)
    if case.is_training:
        # Real rows even out the ranks.
        assert not owed - draws_of(batches)
        assert (draws_of(batches) - owed).total() <= spare
    else:
        assert draws_of(batches) == owed
        assert Counter(row for row, _ in owed.elements()) == dict.fromkeys(case.subset, repeats)


def test_a_distributed_samplers_repeat_that_drop_last_left_out_is_not_served_on_other_ranks():
    case = Case(7, frozenset(), 7, tuple(range(7)), "distributed in order", None, 2, 3, True, 0, repeats=2)

    def job(rank):
        loader = case.loader(rank)
        return next(iter(loader)).ids.tolist(), loader.state_dict()

    (first, state), (second, _) = on_ranks(2, job)
    resumed = replace(case, ranks=1, batch_size=1).loader(0)
    resumed.load_state_dict(state)
    assert sorted(first + second + [int(batch.ids) for batch in resumed]) == sorted([*range(7)] * 2)
