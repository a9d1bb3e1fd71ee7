"""Real hangs, crashes and signals in the workers, and what the workers leave behind."""

import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing

import psutil
import pytest
from processes import descendants, is_gone

import sureframe
from sureframe.options.settings import make_settings
from sureframe.reading.engine import Engine
from sureframe.sampling.request import SampleRequest, checked

from faults import Faulty
from truth import GOOD, eventually, numbers, on_loopback, python, run, write

H264, SHORT = GOOD / "h264.mp4", GOOD / "mpeg4.avi"
CALLS = {
    "sample": lambda decoder: decoder.sample(H264, 1),
    "sample_batch": lambda decoder: decoder.sample_batch([H264] * 2, 1),
    "windows": lambda decoder: next(decoder.windows(H264, 2)),
}


@pytest.mark.parametrize(
    ("fault", "reason", "says"), [("segfault", "crash", "SIGSEGV"), ("spin", "timeout", "no progress")]
)
def test_a_file_that_crashes_or_hangs_twice_is_quarantined_alone(tmp_path, fault, reason, says):
    backend = Faulty(tmp_path, fault, frames=24)
    with sureframe.Decoder(backends=[backend], timeout=1.5, workers=2, quarantine=tmp_path / "q") as decoder:
        batch = decoder.sample_batch([H264, SHORT, H264, H264], [9])
        assert (batch.ok.tolist(), numbers(batch.frames[batch.mask])) == (
            [True, False, True, True],
            [9, 9, 9],
        )
        assert (type(batch.errors[1]), batch.errors[1].reason) == (sureframe.VideoError, reason)
        assert says in batch.errors[1].message
        assert not decoder.sample_batch([SHORT], 1).ok.any()
    assert len(backend.calls) == len(set(backend.calls)) == 2, (
        "two tries, each in a new worker, and then none"
    )
    assert [entry.source for entry in sureframe.Quarantine(tmp_path / "q").entries()] == [str(SHORT)]


def test_one_kill_from_outside_blames_nothing(tmp_path):
    with sureframe.Decoder(backends=[Faulty(tmp_path, "killed", "fine")]) as decoder:
        assert numbers(decoder.sample(H264, [5]).frames) == [5]
        assert decoder.quarantine.entries(None) == []


def test_a_worker_killed_while_idle_does_not_use_up_the_second_try(tmp_path):
    backend = Faulty(tmp_path, "fine", "killed", "fine")
    with sureframe.Decoder(backends=[backend]) as decoder:
        decoder.sample(H264, 1)
        os.kill(backend.calls[0], signal.SIGKILL)
        eventually(lambda: is_gone(backend.calls[0]))
        assert numbers(decoder.sample(H264, [5]).frames) == [5]


def test_the_next_backend_is_tried_before_the_file_is_blamed(tmp_path):
    with sureframe.Decoder(backends=[Faulty(tmp_path, "segfault"), "pyav"]) as decoder:
        clip = decoder.sample(H264, [5])
    assert (numbers(clip.frames), clip.backend, clip.attempts[0].reason) == ([5], "pyav", "crash")


def test_a_slow_decode_that_makes_progress_is_never_killed(tmp_path):
    backend = Faulty(tmp_path, "slow")
    with sureframe.Decoder(backends=[backend], timeout=1.5) as decoder:
        assert decoder.sample(H264, 12).mask.all()
    assert len(backend.calls) == 1


def test_a_timeouts_verdict_lapses_under_a_longer_deadline(tmp_path):
    backend = Faulty(tmp_path, "spin", "spin", "fine")
    options = {"backends": [backend], "quarantine": tmp_path / "q"}
    for timeout in (1, 1, 0.5):
        with pytest.raises(sureframe.VideoError, match="timeout"):
            sureframe.sample(H264, 1, timeout=timeout, **options)
    assert sureframe.sample(H264, 1, timeout=30, **options).mask.all()
    assert (len(backend.calls), H264 in sureframe.Quarantine(tmp_path / "q")) == (3, False)


def test_a_batch_uses_several_workers_and_sample_reuses_one(tmp_path):
    backend = Faulty(tmp_path, "slow")
    with sureframe.Decoder(backends=[backend], workers=2) as decoder:
        decoder.sample_batch([H264] * 4, 2)
    assert len(set(backend.calls) - {os.getpid()}) == 2
    backend.follow("fine")
    for size in (16, 32, 48):
        sureframe.sample(H264, 1, size=size, backends=[backend])
    assert len(set(backend.calls)) == 1


def test_a_decoder_is_safe_across_threads_and_pickles():
    with sureframe.Decoder(workers=2, size=72) as decoder, ThreadPoolExecutor(6) as pool:
        found = pool.map(lambda number: numbers(decoder.sample(H264, [number]).frames)[0], range(40))
        assert list(found) == list(range(40))
        with pickle.loads(pickle.dumps(decoder)) as copy:
            assert copy.sample(H264, 2).frames.equal(decoder.sample(H264, 2).frames)


@pytest.mark.parametrize("ending", ["close", "drop"])
def test_no_child_or_descriptor_outlives_the_decoder(ending):
    gc.collect()
    before = descendants(), psutil.Process().num_fds()
    decoder = sureframe.Decoder(workers=2)
    clip = decoder.sample_batch([H264, b"", H264], [8])
    assert descendants() > before[0]
    if ending == "close":
        left_open = decoder.windows(H264, 2)
        next(left_open)
        decoder.close()
    else:
        del decoder
        gc.collect()
    assert (descendants(), psutil.Process().num_fds()) == before
    assert numbers(clip.frames[0]) == [8]


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_closing_from_another_thread_blames_no_file(tmp_path, call):
    backend = Faulty(tmp_path, "spin")
    decoder = sureframe.Decoder(backends=[backend])
    threading.Thread(target=lambda: eventually(lambda: backend.calls) and decoder.close()).start()
    with pytest.raises(sureframe.SureframeError, match="closed") as raised:
        call(decoder)
    assert (type(raised.value), raised.value.reason) == (sureframe.SureframeError, "cancelled")
    assert decoder.quarantine.entries(None) == []


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_ctrl_c_just_after_a_template_is_forked_leaves_no_child(monkeypatch, call):
    monkeypatch.setenv("TEST_FOLDER", "new")  # A new environment needs a new template.
    fork_exec = subprocess._fork_exec
    forked = []

    def interrupted(*arguments):
        forked.append(fork_exec(*arguments))
        if len(forked) == 1:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return forked[-1]

    monkeypatch.setattr(subprocess, "_fork_exec", interrupted)
    former = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), sureframe.Decoder(workers=1, backends="pyav") as decoder:
            call(decoder)
    finally:
        signal.signal(signal.SIGINT, former)
    assert forked
    assert not any(map(psutil.pid_exists, forked))


def test_cancelling_a_future_ends_its_task_and_the_rest_go_on(tmp_path):
    backend = Faulty(tmp_path, "spin", "fine")
    with closing(Engine(make_settings(backends=[backend], workers=1))) as engine, engine.group() as group:
        running, waiting, wanted = (
            group.submit(engine.sample(H264, SampleRequest(checked([number])))) for number in (1, 2, 3)
        )
        eventually(lambda: backend.calls)
        spinning = backend.calls[0]
        assert waiting.cancel()
        assert running.cancel()
        assert numbers(wanted.result(50).pixels) == [3]
        assert not wait([running, waiting], 0).not_done
        assert (len(backend.calls), is_gone(spinning), engine.ledger.entries(None)) == (2, True, [])


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_spinning_workers_end_with_their_parent(tmp_path, how):
    backend = Faulty(tmp_path, "spin")
    code = """
        import os, signal, time, sureframe
        from faults import Faulty
        from truth import GOOD
        signal.signal(signal.SIGINT, signal.default_int_handler)
        decoder = sureframe.Decoder(backends=[Faulty(sys.argv[1], "spin")], workers=2, quarantine=sys.argv[1] + "/q")
        decoder.probe(GOOD / "h264.mp4")
        if not os.fork():  # A child that lives on must not keep the workers alive.
            sys.stdin.read()
            os._exit(0)
        try:
            decoder.sample_batch([GOOD / "h264.mp4"] * 5, 2)
        except KeyboardInterrupt:
            sys.stdin.read()
    """
    with subprocess.Popen(python(code, tmp_path), stdin=subprocess.PIPE) as parent:
        eventually(lambda: len(backend.calls) == 2)
        template = psutil.Process(backend.calls[0]).ppid()
        parent.send_signal(how)
        eventually(lambda: all(map(is_gone, backend.calls)))
        if how == signal.SIGKILL:
            eventually(lambda: is_gone(template))
    assert len(backend.calls) == 2
    assert not (tmp_path / "q").exists()


@pytest.mark.skipif(os.geteuid(), reason="only root may take real-time priority")
def test_real_time_priority_is_neither_taken_nor_passed_to_a_worker():
    code = """
        import os, sureframe
        from processes import descendants
        from sureframe.backends import testclip
        video = testclip.encoded(testclip.Traits("av1"))
        print(os.sched_getscheduler(0))
        try:
            os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
        except PermissionError:
            pass
        sureframe.probe(video)
        print(*(os.sched_getscheduler(child.pid) for child in descendants()))
    """
    assert run(python(code)).stdout.split() == [str(os.SCHED_OTHER)] * 3


def test_a_script_with_no_main_guard_can_fork_and_keep_its_workers(tmp_path):
    code = f"""
import os, psutil, sureframe
print("start", flush=True)
decoder = sureframe.Decoder(workers=1)
decoder.sample({str(H264)!r}, 1)
started = psutil.Process().children(recursive=True)
if not os.fork():
    print(decoder.sample({str(H264)!r}, [7]).indices.item(), flush=True)
    raise SystemExit
os.wait()
print(decoder.sample({str(H264)!r}, [9]).indices.item(), psutil.Process().children(recursive=True) == started)
"""
    assert run([sys.executable, write(tmp_path / "script.py", code.encode())]).stdout.split() == [
        "start",
        "7",
        "9",
        "True",
    ]


def test_frames_larger_than_dev_shm_come_back():
    code = """
        import sureframe
        from truth import GOOD, numbers
        clip = sureframe.sample(GOOD / "h264.mp4", 40, size=720)
        print(clip.frames.nbytes >> 20, numbers(clip.frames) == list(range(40)))
    """
    small = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=1m none /dev/shm && exec "$@"', "sh"]
    assert run(on_loopback([*small, *python(code)])).stdout.split() == ["105", "True"]


def test_a_worker_that_cant_start_is_the_environments_fault(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/bin/false")
    with (
        sureframe.Decoder(backends=["pyav"]) as decoder,
        pytest.raises(sureframe.BackendError, match="can't start"),
    ):
        decoder.sample_batch([H264], 1)
    assert decoder.quarantine.entries(None) == []
