"""A call with a deadline, or on an event loop. Giving it up frees its worker, harms no other and blames no file.

Whatever these tests wait for would never happen unless the call were given up, so none depends on a time.
"""

import asyncio
import contextvars
import gc
import hashlib
import io
import threading
import weakref

import pytest
import torch
from processes import descendants, is_gone

import sureframe
from sureframe.api.tensor_converter import TensorConverter
from sureframe.ledger.ledger import Quarantine
from sureframe.runtime.process import WorkerProcess
from sureframe.runtime.supervisor import Supervisor

import numbered
from faults import Faulty
from gated import Gated
from servers import Server
from truth import eventually, numbers, shown

VIDEO = numbered.encode(frames=12)
OTHER = numbered.encode(frames=13, clip=1)
both_ways = pytest.mark.parametrize("isolate", [True, False])


class Stuck(io.RawIOBase):
    """A file object, or a sampler function, that waits until the test lets it go."""

    def __init__(self):
        self.reached = threading.Event()
        self.released = threading.Event()
        self._file = io.BytesIO(VIDEO)
        self.seek, self.tell, self.seekable = self._file.seek, self._file.tell, self._file.seekable

    def wait(self, *_):
        self.reached.set()
        self.released.wait()
        return 1

    def read(self, count):
        self.wait()
        raise OSError("the client has gone")


@pytest.fixture
def stuck():
    one = Stuck()
    yield one
    one.released.set()


def overdue(decoder, source, sampler=2, deadline=0.15):
    with pytest.raises(sureframe.SureframeError) as raised:
        decoder.sample(source, sampler, deadline=deadline)
    assert (type(raised.value), raised.value.reason) == (sureframe.SureframeError, "deadline")


def cancel_once(condition, call):
    async def main():
        task = asyncio.ensure_future(call)
        await asyncio.to_thread(eventually, condition)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())


def assert_unharmed(decoder):
    """With one worker, this sample waits for ever unless that is free."""
    assert numbers(decoder.sample(VIDEO, [7]).frames) == [7]
    eventually(lambda: not any(thread.name == "sureframe" for thread in threading.enumerate()))
    assert decoder.quarantine.entries(None) == [] and not decoder.stats.fallbacks
    assert set(decoder.stats.failures) <= {"deadline"}


@both_ways
def test_each_request_gets_its_own_answer_at_its_own_size(isolate):
    async def main(decoder):
        sources = [VIDEO, OTHER, b"<html>"] * 4
        calls = (
            decoder.with_options(size=36 + 9 * at).asample(source, [at], deadline=100)
            for at, source in enumerate(sources)
        )
        return await asyncio.gather(*calls, return_exceptions=True)

    with sureframe.Decoder(workers=2, isolate=isolate) as decoder:
        for at, answer in enumerate(asyncio.run(main(decoder))):
            if at % 3 == 2:
                assert (type(answer), answer.reason) == (sureframe.VideoError, "not_video")
            else:
                assert (shown(answer.frames), answer.frames.shape[2]) == ([(at, at % 3)], 36 + 9 * at)
        with pytest.raises(IndexError):
            decoder.sample(VIDEO, [99], deadline=1e300)


@pytest.mark.parametrize("deadline", [-1, float("nan"), "5", True])
def test_a_deadline_is_a_number_of_seconds(deadline):
    with pytest.raises(ValueError, match="deadline="):
        sureframe.sample(VIDEO, 2, deadline=deadline)
    with pytest.raises(ValueError, match="deadline="):
        asyncio.run(sureframe.Decoder().asample(VIDEO, 2, deadline=deadline))


def test_an_asynchronous_upload_is_the_callers_mistake_and_no_fault_of_storage():
    async def main(decoder):
        await decoder.asample(asyncio.StreamReader(), 2)

    with sureframe.Decoder() as decoder:
        with pytest.raises(ValueError, match="asynchronous"):
            asyncio.run(main(decoder))
        assert decoder.quarantine.entries(None) == []


def test_a_hung_decoder_is_killed_and_its_file_is_not_blamed(tmp_path):
    backend = Faulty(tmp_path, "spin", frames=13)
    before = descendants()
    with sureframe.Decoder(backends=[backend], workers=1) as decoder:
        cancel_once(lambda: backend.calls, decoder.asample(OTHER, 2))
        overdue(decoder, OTHER)
        assert_unharmed(decoder)
        assert all(map(is_gone, backend.calls)) and decoder.stats.failures == {"deadline": 1}
    assert descendants() <= before


@both_ways
@pytest.mark.parametrize("place", ["function", "file object"])
def test_a_request_that_is_stuck_in_the_users_code_holds_no_worker(stuck, isolate, place):
    source, sampler = (VIDEO, lambda info: stuck.wait()) if place == "function" else (stuck, 2)
    with sureframe.Decoder(backends=["pyav"], workers=1, isolate=isolate, retries=0) as decoder:
        cancel_once(stuck.reached.is_set, decoder.asample(source, sampler))
        overdue(decoder, source, sampler)
        assert numbers(decoder.sample(VIDEO, [3]).frames) == [3]
        stuck.released.set()
        assert_unharmed(decoder)


def test_the_deadline_counts_time_in_the_queue(stuck):
    async def main(decoder):
        first = asyncio.ensure_future(decoder.asample(VIDEO, lambda info: stuck.wait()))
        await asyncio.to_thread(stuck.reached.wait)
        with pytest.raises(sureframe.SureframeError, match=r"deadline=0\.05 s"):
            await decoder.asample(OTHER, 2, deadline=0.05)
        stuck.released.set()
        assert len((await first).frames) == 1

    with sureframe.Decoder(backends=["pyav"], workers=1) as decoder:
        asyncio.run(main(decoder))
        assert decoder.stats.samples == {"pyav": 1}


def test_requests_that_are_cancelled_together_do_not_each_cost_a_process(stuck, monkeypatch):
    started = []
    monkeypatch.setattr(
        "sureframe.runtime.supervisor.WorkerProcess",
        lambda *arguments, **options: started.append(1) or WorkerProcess(*arguments, **options),
    )

    async def main(decoder):
        await asyncio.gather(*(decoder.asample(VIDEO, lambda info: stuck.wait()) for _ in range(200)))

    with sureframe.Decoder(backends=["pyav"], workers=1) as decoder:
        cancel_once(stuck.reached.is_set, main(decoder))
        stuck.released.set()
        assert_unharmed(decoder)
    assert len(started) < 50


@pytest.mark.parametrize("fault", ["stall", (503, {"Retry-After": 200})])
def test_storage_and_retries_end_with_the_request(fault):
    with Server() as server, sureframe.Decoder(backends=["pyav"], workers=1) as decoder:
        server.fault = lambda method, number: fault
        url = server.add("a.mp4", VIDEO)
        cancel_once(lambda: server.requests, decoder.asample(url, 2))
        overdue(decoder, url)
        assert_unharmed(decoder)
        eventually(lambda: not server.stalled)


def test_a_decode_in_this_process_stops_too(tmp_path):
    backend = Gated(tmp_path, accelerated=False)
    backend.close_gate()
    with sureframe.Decoder(backends=[backend], workers=1, isolate=False) as decoder:
        cancel_once(backend.arrivals, decoder.asample(OTHER, 2))
        eventually(lambda: not any(thread.name == "sureframe" for thread in threading.enumerate()))
        backend.open_gate()
        assert_unharmed(decoder)


def test_on_a_device_the_session_stops_and_its_neighbours_go_on(tmp_path):
    device = Gated(tmp_path)
    device.close_gate()

    async def main(decoder):
        neighbour = asyncio.ensure_future(decoder.asample(VIDEO, [5]))
        # Only one session is left, so each request reaches the gate only if the one before has stopped.
        for count in range(2, 9):
            task = asyncio.ensure_future(decoder.asample(OTHER, 2))
            await asyncio.to_thread(eventually, lambda count=count: len(device.arrivals()) == count)
            task.cancel()
        device.open_gate()
        return await neighbour

    with sureframe.Decoder(backends=[device, "pyav"], gpu_sessions=2) as decoder:
        clip = asyncio.run(main(decoder))
        assert (clip.backend, numbers(clip.frames)) == ("device", [5])
        assert decoder.sample_batch([OTHER] * 2, 2).backends == ["device"] * 2
        assert_unharmed(decoder)
    assert len({pid for pid, _, _ in device.arrivals()}) == 1


def test_nothing_slow_is_done_on_the_event_loop(monkeypatch, tmp_path):
    threads = {}
    request_id = contextvars.ContextVar("request_id")

    def watch(owner, name):
        function = getattr(owner, name)

        def watched(*arguments, **options):
            threads.setdefault(name, set()).add((threading.get_ident(), request_id.get()))
            return function(*arguments, **options)

        monkeypatch.setattr(owner, name, watched)

    async def main(decoder):
        request_id.set("mine")
        await decoder.asample(VIDEO, 2)
        with pytest.raises(sureframe.VideoError):
            await decoder.asample(b"<html>", 2)

    with sureframe.Decoder(quarantine=tmp_path, dtype=torch.float32) as decoder:
        watched = {hashlib: "sha256", Supervisor: "connect", Quarantine: "record", TensorConverter: "clip"}
        for owner, name in watched.items():
            watch(owner, name)
        asyncio.run(main(decoder))
        monkeypatch.undo()
    assert set(threads) == set(watched.values())
    assert all(
        ident != threading.get_ident() and seen == "mine" for ident, seen in set().union(*threads.values())
    )


@pytest.mark.parametrize("outcome", ["good", "bad", "mistaken", "overdue"])
def test_an_upload_is_freed_without_the_garbage_collector(outcome):
    """Uploads are large and few, so a cycle that held one could last a long time."""

    class Upload(bytes):
        pass

    async def main(decoder):
        upload = Upload(b"<html>" if outcome == "bad" else VIDEO)
        upload.witness = Stuck()
        witness = weakref.ref(upload.witness)
        released = threading.Event()
        samplers = {"mistaken": [99], "overdue": lambda info: released.wait() and 2}
        try:
            await decoder.asample(
                upload, samplers.get(outcome, 2), deadline=0.1 if outcome == "overdue" else None
            )
        except (sureframe.SureframeError, IndexError):
            assert outcome != "good"
        released.set()
        return witness

    gc.disable()
    try:
        with sureframe.Decoder(backends=["pyav"], workers=1) as decoder:
            witness = asyncio.run(main(decoder))
            eventually(lambda: not any(thread.name == "sureframe" for thread in threading.enumerate()))
            assert witness() is None
    finally:
        gc.enable()
