"""A stand-in NVIDIA driver, on which PyAV's real CUDA hwaccel gives true pixels.

    python tests/standin COMMAND...

runs a command with it. That command may then use ``Driver``. It can't show the silicon's pixels, races between
streams, real IPC, time slicing or true speed. torch's CUDA doesn't run on it, so site/ puts the CPU in its place.
Nor does DALI's GPU operator, so with STANDIN_DALI=imitation, dali_operator.py takes its place.
"""

import ctypes
import io
import mmap
import os
import re
import struct
import subprocess
from pathlib import Path

import av
import numpy as np
from av.codec.hwaccel import HWAccel

HERE = Path(__file__).parent
HANG, OUT_OF_MEMORY, NO_DEVICE, ILLEGAL_ADDRESS, NOT_SUPPORTED, UNKNOWN = -1, 2, 100, 700, 801, 999
# Bits of ``missing_codecs``, from cudaVideoCodec.
H264, HEVC, VP9, AV1 = (1 << codec for codec in (4, 8, 10, 11))
H100 = {
    "gpus": 1,
    "engines": 7,
    "fps_1080p": 730,
    "create_ms": 60,
    "missing_codecs": AV1,
    "compute_mode": 0,
    "mps": 0,
    "reports_status": 1,
}
LEFT_TO_THE_CPU = ("vp8", "mpeg4", "mpeg2video", "mjpeg", "h264 10-bit")
_COUNTERS = ("decoders_created", "pictures_decoded", "pictures_mapped", "errors_reported", "imports")


class Process(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_long) for name in ("pid", "gpus_used", "bytes", "peak_bytes", "context_flags")
    )


class State(ctypes.Structure):
    _fields_ = (
        *(
            (name, ctypes.c_long)
            for name in (*H100, *_COUNTERS, "process_count", "fault_code", "faults_left")
        ),
        ("fault_call", ctypes.c_char * 32),
        ("processes", Process * 256),
    )


def build(folder):
    """Compile the driver into a new folder, and return the environment in which programs use it."""
    from sureframe.backends.cuda import forwarder_build

    assert forwarder_build.build() is None, "a checkout's forwarder may be older than its source"
    (folder / "pictures").mkdir(parents=True)
    (folder / "state").write_bytes(bytes(State(**H100)))
    # Every other driver function that FFmpeg looks up succeeds and does nothing.
    libraries = Path(av.__file__).parent.with_name("av.libs").glob("libav[uc]*")
    names = {
        name for path in libraries for name in re.findall(rb"\0(cu(?:vid)?[A-Z]\w+)(?=\0)", path.read_bytes())
    }
    stubs = b"".join(b"__attribute__((weak)) int %s() { return 0; }\n" % name for name in sorted(names))
    (folder / "stubs.c").write_bytes(stubs)
    compiler = ["gcc", "-O2", "-shared", "-fPIC", "-pthread", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(
        [*compiler, "-o", folder / "libcuda.so.1", HERE / "driver.c", folder / "stubs.c"], check=True
    )
    (folder / "libnvcuvid.so.1").symlink_to("libcuda.so.1")
    paths = {"LD_LIBRARY_PATH": [folder], "PYTHONPATH": [HERE / "site", HERE.parent]}
    joined = {
        name: os.pathsep.join(filter(None, [*map(str, first), os.environ.get(name)]))
        for name, first in paths.items()
    }
    return {**os.environ, **joined, "STANDIN_FOLDER": str(folder), "OMP_NUM_THREADS": "1"}


class Driver:
    """Reads and sets the state that all processes on the stand-in share."""

    def __init__(self):
        self._folder = Path(os.environ["STANDIN_FOLDER"])
        with (self._folder / "state").open("r+b") as file:
            self.state = State.from_buffer(mmap.mmap(file.fileno(), 0))
        self._known = set()

    def reset(self, **settings):
        for name, value in {**H100, **dict.fromkeys(_COUNTERS, 0), "faults_left": 0, **settings}.items():
            setattr(self.state, name, value)

    def fail(self, call, code, times=1 << 60):
        """Make the next calls of that function return the code. An illegal address also fails all later calls."""
        self.state.faults_left = 0
        self.state.fault_call, self.state.fault_code, self.state.faults_left = call.encode(), code, times

    def workers(self):
        """The other living processes that have used a GPU."""
        used = (one for one in self.state.processes if one.pid not in (0, os.getpid()))
        return [one for one in used if Path(f"/proc/{one.pid}").exists()]

    def own_bytes(self):
        return sum(one.bytes for one in self.state.processes if one.pid == os.getpid())

    def learn(self, source):
        """Store the pictures of a video, and of the self-test clips that go with it. Returns the source."""
        from sureframe.backends import damage_test, testclip
        from sureframe.options.settings import make_settings
        from sureframe.reading.engine import Engine

        engine = Engine(make_settings(isolate=False, index_cache=False))
        index = engine.run(engine.index(source))
        self.store(source if isinstance(source, bytes) else Path(source).read_bytes(), index.info.stream)
        for hides in (False, True):
            self.store(testclip.encoded(testclip.Traits.of(index, may_hide_pictures=hides)))
        if index.info.codec in damage_test.CODECS:
            self.store(damage_test.intact_clip(index.info.codec))
        return source

    def learn_test_clips(self):
        """Learn the clips that ``sureframe doctor`` samples."""
        from sureframe.backends import testclip

        for name, clips in testclip.clips_by_format().items():
            for traits in clips if name not in LEFT_TO_THE_CPU else ():
                self.learn(testclip.encoded(traits))

    def store(self, data, stream=0):
        """File each picture of a plain decode on the CPU under the key that the driver gives it."""
        if data in self._known:
            return
        self._known.add(data)
        library = ctypes.CDLL("libcuda.so.1")
        is_recording = ctypes.c_int.in_dll(library, "is_recording")
        is_recording.value = True
        library.cuCtxPushCurrent_v2(ctypes.c_void_p(1))
        try:
            hwaccel = HWAccel("cuda", 0, False, {"primary_ctx": "0", "current_ctx": "1"}, is_hw_owned=True)
            keys = [
                ctypes.c_uint64.from_address(one.planes[0].buffer_ptr).value
                for one in _frames(data, stream, hwaccel)
            ]
        finally:
            library.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))
            is_recording.value = False
        for key, frame in zip(keys, _frames(data, stream, None), strict=True):
            path, picture = self._folder / "pictures" / f"{key:016x}", _semiplanar(frame)
            assert not path.exists() or path.read_bytes() == picture, "two different pictures have one key"
            path.write_bytes(picture)


def _frames(data, stream, hwaccel):
    lenient = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}
    # Pictures that an edit list hides are decoded too.
    with av.open(io.BytesIO(data), options={"ignore_editlist": "1"}, **lenient) as container:
        stream = container.streams[stream]
        found = decoder = stream.codec_context
        if hwaccel:
            decoder = av.CodecContext.create(found.codec.canonical_name, "r", hwaccel)
            decoder.extradata, decoder.pix_fmt = found.extradata, found.pix_fmt
            decoder.width, decoder.height = found.width, found.height
        decoder.thread_count, decoder.options = 1, {"apply_cropping": "0"}
        for packet in container.demux(stream):
            yield from decoder.decode(packet)


def _semiplanar(frame):
    """The frame's own samples, as NV12 or P010, with no conversion of range."""
    bits = frame.format.components[0].bits
    kind = np.dtype("u1" if bits == 8 else "<u2")
    y, u, v = (
        np.frombuffer(plane, kind).reshape(plane.height, -1)[:, : plane.width] << (8 * kind.itemsize - bits)
        for plane in frame.planes
    )
    return struct.pack("II", y[0].nbytes, len(y)) + y.tobytes() + np.stack((u, v), -1).tobytes()
