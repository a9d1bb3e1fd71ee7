"""The table of reasons agrees with the promise that only a file's own fault is stored against it."""

import pytest

import sureframe
from sureframe import BackendError, Reason, StorageError
from sureframe.errors import UnsatisfiableRequest
from sureframe.faults import FAULTS, Lifetime, Owner, fault_of

from truth import GOOD


def test_every_reason_has_a_row():
    assert set(FAULTS) == set(Reason)


def test_a_fault_has_a_pause_just_if_its_lifetime_is_one():
    paused = {reason for reason, fault in FAULTS.items() if fault.lifetime is Lifetime.PAUSE}
    assert {reason for reason, fault in FAULTS.items() if fault.pause} == paused


@pytest.mark.parametrize("kind", [BackendError, StorageError, UnsatisfiableRequest])
def test_only_a_video_error_can_blame_the_file(kind):
    assert [reason for reason in Reason if fault_of(kind(reason, "")).owner is Owner.FILE] == []


class Refusing:
    name, accelerated = "refusing", False

    def __init__(self, reason):
        self.reason = reason

    def preflight(self):
        pass

    def check(self, index, runs):
        pass

    def decode(self, video, runs, gpu):
        raise BackendError(self.reason, "it refuses")


@pytest.mark.parametrize("reason", sorted(set(Reason) - {Reason.CRASH, Reason.TIMEOUT}))
def test_no_reason_that_a_backend_gives_quarantines_a_file(reason):
    with sureframe.Decoder(backends=[Refusing(reason), "pyav"], isolate=False) as decoder:
        assert [attempt.reason for attempt in decoder.sample(GOOD / "h264.mp4", 1).attempts] == [reason]
        assert decoder.quarantine.entries(None) == []
