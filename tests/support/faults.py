"""A backend that goes wrong on purpose, and otherwise decodes as the real PyAV backend does."""

import ctypes
import os
import re
import signal
import time
from pathlib import Path

from sureframe.backends import PyAV, testclip
from sureframe.media.decode.plan import plan

# What DALI, torch and FFmpeg say, and the reason that each must be given.
MESSAGES = {
    "no_driver": ('Assert on "cuInitChecked()" failed: CUDA is not available', "no_gpu"),
    "no_device": ("The pipeline requires a CUDA-capable GPU", "no_gpu"),
    "old_driver": ("CUDA runtime API error cudaErrorInsufficientDriver (35)", "no_gpu"),
    "no_library": ("CUDA driver API error CUDA_ERROR_SHARED_OBJECT_SYMBOL_NOT_FOUND (302)", "no_nvcuvid"),
    "ffmpeg_no_library": ("Failed loading nvcuvid", "no_nvcuvid"),
    "torch_fork": ("Cannot re-initialize CUDA in forked subprocess", "cuda_in_worker"),
    "torch_unaware": ("CUDA error: initialization error", "cuda_in_worker"),
    "dali_fork": ("CUDA runtime API error cudaErrorInitializationError (3)", "cuda_in_worker"),
    "memory": ("CUDA driver API error CUDA_ERROR_OUT_OF_MEMORY (2)", "out_of_memory"),
    "sticky": ("CUDA runtime API error cudaErrorIllegalAddress (700)", "poisoned_context"),
    "profile": ("Codec configuration not supported on this GPU", "unsupported_format"),
    "small": ("Video is too small", "unsupported_size"),
    "packet": ("Failed to send packet to decoder", "decode_failed"),
    "create": ('Failed to create video decoder for "memory file"', "decode_failed"),
}
SIGNALS = {"killed": signal.SIGKILL, "terminated": signal.SIGTERM, "stopped": signal.SIGSTOP}
SELF_TEST_SIZES = (testclip.ALIGNED_SIZE, testclip.UNALIGNED_SIZE)


class Faulty(PyAV):
    """Follows a script in a folder, so that it works from any process: one line for each call to decode.

    The last line repeats. A fault applies only to videos of ``frames`` frames, if that is given.
    """

    def __init__(self, folder, *script, name="faulty", accelerated=False, frames=None, in_self_test=False):
        self.name, self.accelerated, self._frames, self._in_self_test = (
            name,
            accelerated,
            frames,
            in_self_test,
        )
        self._script, self._log = Path(folder, f"{name}.script"), Path(folder, f"{name}.log")
        self.follow(*script)

    def follow(self, *script):
        self._script.write_text("\n".join(script))
        self._log.write_text("")

    @property
    def calls(self):
        """The process id of each call since ``follow``."""
        return [int(line) for line in self._log.read_text().split()]

    def decode(self, video, runs, gpu):
        index = video.index
        is_self_test = index.coded_size in SELF_TEST_SIZES
        if is_self_test != self._in_self_test or self._frames not in (None, index.info.num_frames):
            yield from video.frames(runs)
            return
        script = self._script.read_text().split()
        fault = script[min(len(self.calls), len(script) - 1)]
        with self._log.open("a") as log:
            log.write(f"{os.getpid()}\n")
        if fault in MESSAGES:
            raise RuntimeError(MESSAGES[fault][0])
        if fault == "bad_alloc":
            raise MemoryError("std::bad_alloc")
        if fault == "segfault":
            ctypes.string_at(0)
        if fault in SIGNALS:
            os.kill(os.getpid(), SIGNALS[fault])
        if fault == "bug":
            raise AttributeError("a module lacks a name")
        if fault == "exit":
            raise SystemExit
        if fault == "spin":  # In C, with the GIL held.
            re.match(r"(a+)+b", "a" * 200)
        for run in runs:
            for number in run.frames[: -1 if fault == "too_few" else None]:
                time.sleep(0.25 if fault == "slow" else 0)
                wrong = number + 1 if number + 1 < index.info.num_frames else number - 1
                ((_, frame),) = video.frames(plan(index, [wrong if fault == "next_frame" else number]))
                yield number, frame
