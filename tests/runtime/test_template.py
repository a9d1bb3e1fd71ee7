"""Workers are forked from a template, and behave as if each had been started by the caller."""

import gc
import os
import resource
import signal
import sys
from pathlib import Path

import psutil
import pytest
from processes import descendants, is_gone, workers

import sureframe
from sureframe.runtime import connection

from faults import Faulty
from truth import GOOD, eventually, numbers, write

H264 = GOOD / "h264.mp4"


@pytest.fixture
def own_template(monkeypatch, tmp_path):
    """A new environment needs a new template, which no other test shares."""
    monkeypatch.setenv("TEST_FOLDER", str(tmp_path))


@pytest.fixture
def in_template(monkeypatch, tmp_path):
    """Run some code in each template as it starts."""

    def install(code):
        folder = write(tmp_path / "site" / "sitecustomize.py", code.encode()).parent
        monkeypatch.setenv("PYTHONPATH", str(folder))

    return install


def start_worker(decoder):
    others = workers()
    decoder.probe(H264)
    (worker,) = workers() - others
    return worker


@pytest.mark.parametrize("ending", ["close", "drop"])
def test_decoders_share_a_template_that_ends_with_the_last(own_template, ending):
    gc.collect()
    processes = descendants()
    descriptors = psutil.Process().num_fds()
    first = sureframe.Decoder(backends="pyav")
    second = sureframe.Decoder(backends="pyav")
    one = start_worker(first)
    other = start_worker(second)
    template = one.parent()
    assert descendants() - processes == {template, one, other}
    assert template.num_threads() == 1
    assert not [part for part in template.memory_maps() if "libtorch" in part.path or "cuvid" in part.path]
    assert other.num_fds() == one.num_fds(), "a worker holds nothing of an earlier one's"
    assert len({os.getpgid(process.pid) for process in (psutil.Process(), template, one, other)}) == 4

    first.close()
    assert descendants() - processes == {template, other}
    if ending == "close":
        second.close()
    else:
        del second
        gc.collect()
    assert not [process for process in (template, one, other) if process.is_running()]
    assert psutil.Process().num_fds() == descriptors


@pytest.mark.parametrize("change", ["environment", "folder", "path", "affinity", "umask", "limit"])
def test_a_worker_is_as_the_caller_is_now(change, monkeypatch, request, tmp_path):
    with sureframe.Decoder(backends="pyav") as early, sureframe.Decoder(backends="pyav") as late:
        early.probe(H264)
        if change == "environment":
            monkeypatch.setenv("TEST_FOLDER", "new")
            assert start_worker(late).environ()["TEST_FOLDER"] == "new"
        elif change == "folder":
            monkeypatch.chdir(tmp_path)
            assert start_worker(late).cwd() == str(tmp_path)
        elif change == "path":
            monkeypatch.syspath_prepend(tmp_path)
            assert str(tmp_path) in " ".join(start_worker(late).cmdline())
        elif change == "affinity":
            cpus = os.sched_getaffinity(0)
            request.addfinalizer(lambda: os.sched_setaffinity(0, cpus))
            os.sched_setaffinity(0, [max(cpus)])
            assert start_worker(late).cpu_affinity() == [max(cpus)]
        elif change == "umask":
            umask = os.umask(0o057)
            request.addfinalizer(lambda: os.umask(umask))
            assert "Umask:\t0057" in Path(f"/proc/{start_worker(late).pid}/status").read_text()
        else:
            soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            request.addfinalizer(lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard)))
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft - 1, hard))
            assert start_worker(late).rlimit(resource.RLIMIT_NOFILE) == (soft - 1, hard)


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_template_harms_no_sample_and_blames_no_file(own_template, tmp_path, fate):
    backend = Faulty(tmp_path, "fine", "segfault", "fine")
    before = descendants()
    with sureframe.Decoder(backends=[backend], workers=1) as decoder:
        worker = start_worker(decoder)

        def lose_template(info):
            worker.parent().send_signal(fate)
            return [5]

        assert numbers(decoder.sample(H264, lose_template).frames) == [5]
        assert backend.calls == [worker.pid]
        assert numbers(decoder.sample(H264, [6]).frames) == [6], "a crash still gets a second try"
        assert decoder.quarantine.entries(None) == []

        last = psutil.Process(backend.calls[-1])
        last.parent().send_signal(fate)
    assert is_gone(last.pid)
    assert descendants() <= before


def test_a_stopped_template_still_says_how_its_worker_ended(own_template, tmp_path):
    with sureframe.Decoder(backends=[Faulty(tmp_path, "segfault")], workers=1) as decoder:
        start_worker(decoder).parent().suspend()
        with pytest.raises(sureframe.VideoError, match="SIGSEGV"):
            decoder.sample(H264, 1)


def test_a_worker_that_hangs_is_killed_without_its_template(own_template, tmp_path):
    with sureframe.Decoder(backends=[Faulty(tmp_path, "spin", "fine")], workers=1, timeout=1) as decoder:
        worker = start_worker(decoder)
        worker.parent().kill()
        assert numbers(decoder.sample(H264, [5]).frames) == [5]
        assert is_gone(worker.pid)


def test_a_fork_that_fails_is_tried_again(in_template):
    in_template("""
import errno, os
fork, failures = os.fork, [OSError(errno.EAGAIN, "no room")] * 3
def failing():
    if failures:
        raise failures.pop()
    return fork()
os.fork = failing
""")
    with sureframe.Decoder(backends="pyav") as decoder:
        assert numbers(decoder.sample(H264, [5]).frames) == [5]


def test_a_template_that_hangs_is_replaced(in_template, monkeypatch, tmp_path):
    log = tmp_path / "pid"
    in_template(f"""
import os, time
if not os.path.exists({str(log)!r}):
    with open({str(log)!r}, "w") as file:
        file.write(str(os.getpid()))
    time.sleep(999)
""")
    kill = connection.WorkerProcess.kill

    def then_be_patient(*args, **options):
        eventually(lambda: log.exists() and log.read_text())
        monkeypatch.setattr(connection, "_LONGEST_START", 120)
        kill(*args, **options)

    monkeypatch.setattr(connection, "_LONGEST_START", 0.2)
    monkeypatch.setattr(connection.WorkerProcess, "kill", then_be_patient)
    with sureframe.Decoder(backends="pyav") as decoder:
        assert numbers(decoder.sample(H264, [5]).frames) == [5]
        assert is_gone(int(log.read_text()))


def test_a_caller_that_ignores_sigchld_outlasts_templates_that_are_killed(in_template, request, tmp_path):
    in_template(f"""
import os
with open({str(tmp_path / "tries")!r}, "a") as file:
    if file.tell() < 3:
        print(file=file, flush=True)
        os.kill(os.getpid(), 9)
""")
    former = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    request.addfinalizer(lambda: signal.signal(signal.SIGCHLD, former))
    with sureframe.Decoder(backends="pyav") as decoder:
        assert numbers(decoder.sample(H264, [5]).frames) == [5]


def test_a_template_that_cant_start_says_why(monkeypatch, tmp_path):
    script = write(tmp_path / "python", b"#!/bin/sh\necho no module named av >&2\nexit 3\n")
    script.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(script))
    with (
        sureframe.Decoder(backends="pyav") as decoder,
        pytest.raises(sureframe.BackendError, match="status 3 after writing 'no module named av'"),
    ):
        decoder.probe(H264)
