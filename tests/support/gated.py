"""A backend that waits at a gate which the test opens, so that tests can arrange queues without timing them."""

import os
import re
import signal
import threading
import time
from pathlib import Path

from sureframe import BackendError

from faults import SELF_TEST_SIZES


class Gated:
    """It works from any process, through files in a folder. Videos are told apart by their number of frames.

    ``faults`` maps such a number, or ``"self-test"``, to ``"error"``, ``"crash"``, ``"hang"`` or ``"spin"``.
    A spin is a hang with the GIL held.
    """

    def __init__(
        self, folder, name="device", accelerated=True, faults=None, refuses=(), waits_for_faults=True
    ):
        self.name, self.accelerated, self._faults, self._refuses = name, accelerated, faults or {}, refuses
        self._folder, self._waits_for_faults = Path(folder, name), waits_for_faults
        self._folder.mkdir()

    def close_gate(self, gate="sample"):
        (self._folder / f"{gate}.closed").touch()

    def open_gate(self, gate="sample"):
        (self._folder / f"{gate}.closed").unlink()

    def arrivals(self, gate="sample"):
        """The process, the object and the video's number of frames, for each decode that has reached the gate."""
        log = self._folder / f"{gate}.log"
        return (
            [tuple(map(int, line.split())) for line in log.read_text().splitlines()] if log.exists() else []
        )

    def preflight(self):
        pass

    def check(self, index, runs):
        if index.info.num_frames in self._refuses:
            raise BackendError("unsupported_format", "it refuses this one")

    def decode(self, video, runs, gpu):
        frames, is_self_test = video.index.info.num_frames, video.index.coded_size in SELF_TEST_SIZES
        gate = "self-test" if is_self_test else "sample"
        with (self._folder / f"{gate}.log").open("a") as log:
            log.write(f"{os.getpid()} {id(self)} {frames}\n")
        fault = self._faults.get(gate if is_self_test else frames)
        if fault == "hang":
            threading.Event().wait()
        while (self._folder / f"{gate}.closed").exists():
            video.content.heartbeat.beat()
            time.sleep(0.005)
        if fault == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        if fault == "spin":
            re.match(r"(a+)+b", "a" * 200)
        if fault == "error":
            raise RuntimeError("Failed to send packet to decoder")
        # A sample stays in the process until it is killed, if another sample is about to end it.
        while (
            self._waits_for_faults
            and not is_self_test
            and any(pid == os.getpid() and n in self._faults for pid, _, n in self.arrivals())
        ):
            video.content.heartbeat.beat()
            time.sleep(0.005)
        yield from video.frames(runs)
