"""What the stand-ins do where the real libraries are wrong or silent, and what install() does."""

import gc
import importlib.metadata
import importlib.util
import io
import multiprocessing
import os
import pickle
import sys
import types

import fsspec
import pytest
import torch

import sureframe
from sureframe.compat import decord, torchcodec
from sureframe.compat.torchcodec.decoders import VideoDecoder

from truth import BROKEN, DEGRADED, GOOD, numbers, rgb, sequential, write

H264 = GOOD / "h264.mp4"
DAMAGED = DEGRADED / "damaged_frame.mp4"
"""Frames 20 to 29 are damaged."""
READS = {
    "decord": lambda source, wanted: decord.VideoReader(source).get_batch(wanted).asnumpy(),
    "torchcodec": lambda source, wanted: VideoDecoder(source).get_frames_at(wanted).data,
}


@pytest.mark.parametrize("library", READS)
@pytest.mark.parametrize(
    "name", ["h264_b_frames.avi", "h264_clock_reset.ts", "h264_edit_list.mp4", "h264_raw.h264", "mpeg2.ts"]
)
def test_frames_are_right_where_the_real_libraries_go_wrong(library, name):
    truth = numbers([rgb(frame) for frame in sequential(GOOD / name)])
    wanted = [len(truth) - 1, 0, 3, 12]
    assert numbers(READS[library](GOOD / name, wanted)) == [truth[number] for number in wanted]


@pytest.mark.parametrize("library", READS)
def test_damage_is_logged_and_recorded_in_the_ledger_that_install_names(library, install, tmp_path, events):
    install(library, quarantine=tmp_path / "q")
    assert numbers(READS[library](DAMAGED, [3])) == [3]
    assert events("damaged_frame") == []
    assert len(READS[library](DAMAGED, [3, 25])) == 2
    (event,) = events("damaged_frame")
    assert "frame 25" in event["message"]
    assert event["source"] == str(DAMAGED)
    with pytest.raises(RuntimeError, match="web_page"):
        READS[library](BROKEN / "web_page.mp4", [0])
    ledger = sureframe.Quarantine(tmp_path / "q")
    assert {entry.status for entry in ledger.entries(None)} == {"degraded", "quarantined"}


@pytest.mark.parametrize("fault_tol", [2, 0.06])
def test_fault_tol_limits_the_damaged_frames(fault_tol):
    reader = decord.VideoReader(DAMAGED, fault_tol=fault_tol)
    reader.get_batch([0, 21, 22, 22])
    with pytest.raises(decord.DECORDLimitReachedError):
        reader[23]


def test_a_failed_read_raises_each_librarys_kind_of_error(tmp_path):
    path = write(tmp_path / "a.mp4", H264)
    reader = decord.VideoReader(path)
    decoder = VideoDecoder(path)
    path.write_bytes(DAMAGED.read_bytes()[::-1])
    with pytest.raises(decord.DECORDError, match=r"a\.mp4"):
        reader[0]
    with pytest.raises(RuntimeError, match=r"a\.mp4"):
        decoder[:2]


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_file_is_still_read_once_its_path_is_gone(is_replaced, tmp_path, events):
    path = write(tmp_path / "a.mp4", H264)
    with path.open("rb") as file:
        readers = [decord.VideoReader(path), decord.VideoReader(file)]
    decoder = VideoDecoder(path)
    assert numbers([readers[0].next().asnumpy()]) == [0]
    path.unlink()
    if is_replaced:
        write(path, GOOD / "vp9.webm")
    assert numbers([readers[0].next().asnumpy() for _ in range(39)]) == list(range(1, 40))
    assert numbers(readers[1].get_batch([30, 2]).asnumpy()) == [30, 2]
    assert decoder.metadata.bit_rate > 0
    assert numbers(decoder[7:9]) == [7, 8]
    assert events("unreachable") == []


def test_metadata_keeps_neither_the_file_nor_its_bytes(tmp_path):
    path = write(tmp_path / "a.mp4", H264)
    kept = [VideoDecoder(source).metadata for source in (path, path.read_bytes())]
    gc.collect()
    assert str(path) not in [
        os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")
    ]
    path.unlink()
    assert kept[0] == kept[1]
    assert len(pickle.dumps(kept)) < 2000


def test_torchcodec_takes_an_object_with_only_read_and_seek():
    file = io.BytesIO(H264.read_bytes())
    bare = types.SimpleNamespace(read=file.read, seek=lambda offset, whence: file.seek(offset, whence))
    assert numbers(READS["torchcodec"](bare, [9])) == [9]


def test_decord_reads_a_remote_file_object_that_has_been_closed():
    class Remote(fsspec.spec.AbstractBufferedFile):
        def _fetch_range(self, start, end):
            return H264.read_bytes()[start:end]

    with Remote(fsspec.filesystem("file"), str(H264)) as file:
        reader = decord.VideoReader(file)
    assert numbers([reader[torch.tensor([9])].asnumpy()]) == [9]


def test_decord_reads_a_file_object_from_its_position():
    file = io.BytesIO(b"header" + H264.read_bytes())
    file.read(6)
    assert numbers(READS["decord"](file, [9])) == [9]


def test_unlike_the_real_ones_they_pickle():
    reader = decord.VideoReader(H264, width=128, height=72)
    reader.seek_accurate(11)
    reader, decoder = pickle.loads(pickle.dumps((reader, VideoDecoder(H264))))
    assert reader.next().shape == (72, 128, 3)
    assert numbers([reader.next().asnumpy()]) == numbers(decoder[12:13]) == [12]
    assert decoder.metadata.bit_rate > 0


def test_floats_keep_more_than_8_bits():
    assert VideoDecoder(H264, output_dtype="auto")[0].dtype == torch.uint8
    path = GOOD / "h264_10_bit.mkv"
    floats = VideoDecoder(path, output_dtype="auto")[0] * 255
    assert (floats - VideoDecoder(path)[0]).abs().mean() < 2.5
    assert (floats - floats.round()).abs().max() > 0.2


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("decord.AudioReader", lambda: decord.AudioReader(H264)),
        ("decord.VideoLoader", lambda: decord.VideoLoader([H264])),
        ("mxnet", lambda: decord.bridge.set_bridge("mxnet")),
        ("AudioDecoder", lambda: torchcodec.decoders.AudioDecoder(H264)),
        ("VideoEncoder", lambda: torchcodec.encoders.VideoEncoder()),
        ("custom_frame_mappings", lambda: VideoDecoder(H264, custom_frame_mappings="{}")),
        ("cpu_fallback", lambda: VideoDecoder(H264).cpu_fallback),
    ],
)
def test_what_is_not_supported_is_named(name, call):
    with pytest.raises(NotImplementedError, match=name):
        call()


def test_install_gives_just_the_libraries_named(install):
    install("decord")
    from decord._ffi.base import DECORDError
    from decord.bridge import set_bridge

    assert (DECORDError, set_bridge) == (decord.DECORDError, decord.bridge.set_bridge)
    assert importlib.util.find_spec("decord") is decord.__spec__
    assert importlib.metadata.version("decord") == decord.__version__
    assert sys.modules.get("torchcodec") is not torchcodec


def test_install_warns_if_it_comes_too_late(install):
    sys.modules["decord"] = types.ModuleType("decord")
    with pytest.warns(RuntimeWarning, match="imported before") as caught:
        install("decord")
    assert caught[0].filename == __file__
    assert sys.modules["decord"] is decord


def test_install_refuses_what_it_would_ignore(install):
    with pytest.raises(ValueError, match="opencv"):
        install("decord", "opencv")
    for name in ("size", "stream"):
        with pytest.raises(TypeError, match=name):
            install("decord", **{name: 1})
    assert sys.modules.get("decord") is not decord


def test_install_holds_in_a_spawned_process(install, tmp_path):
    install("decord", quarantine=tmp_path / "q")
    code = f"import decord; decord.VideoReader({str(DAMAGED)!r})[25]"
    child = multiprocessing.get_context("spawn").Process(target=exec, args=(code,))
    child.start()
    child.join()
    assert child.exitcode == 0
    assert [entry.status for entry in sureframe.Quarantine(tmp_path / "q").entries(None)] == ["degraded"]
