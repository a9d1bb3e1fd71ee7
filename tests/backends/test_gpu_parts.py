"""The parts of the GPU path that need no driver: the choice of GPU, the pool of decoders, and the test clips."""

import contextlib
import io
import threading
import types

import av
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sureframe
from sureframe.backends import PyAV, damage_test, testclip
from sureframe.backends.cuda import process
from sureframe.backends.cuda.dali_memory import DaliMemory, ShareFull
from sureframe.backends.cuda.decoder_pool import DecoderPool
from sureframe.backends.user import UserBackend
from sureframe.errors import DeviceError, Reason
from sureframe.media.bitstream import header_parser_for
from sureframe.routing import breaker
from sureframe.storage.heartbeat import Heartbeat

import numbered
from truth import numbers, sequential


@pytest.mark.parametrize(
    ("variables", "current", "reserved", "rank", "expected"),
    [
        ({}, None, None, None, 0),
        ({"LOCAL_RANK": "3", "SLURM_LOCALID": "0"}, None, None, None, 3),
        ({"SLURM_LOCALID": "2"}, None, None, None, 2),
        ({"SLURM_LOCALID": "3", "CUDA_VISIBLE_DEVICES": "3"}, None, None, None, 0),
        ({"SLURM_LOCALID": "3", "CUDA_VISIBLE_DEVICES": ""}, None, None, None, 0),
        ({"OMPI_COMM_WORLD_LOCAL_RANK": "1"}, None, None, None, 1),
        ({"LOCAL_RANK": "3"}, 2, [0, 0, 0, 0], None, 2),
        ({"LOCAL_RANK": "3"}, 0, [0, 0, 0, 0], None, 3),
        ({"LOCAL_RANK": "3"}, 0, [9, 0, 0, 1], None, 3),
        ({"LOCAL_RANK": "3"}, 0, [9, 0, 0, 0], None, 0),
        ({"LOCAL_RANK": "3"}, 0, [0], None, 0),
        ({}, 0, [0, 0, 5, 0], None, 2),
        ({"SLURM_LOCALID": "0"}, None, None, 7, 3),
    ],
)
def test_a_rank_that_never_set_its_device_still_gets_its_own_gpu(
    monkeypatch, variables, current, reserved, rank, expected
):
    cuda = types.SimpleNamespace(
        is_initialized=lambda: current is not None,
        current_device=lambda: current,
        device_count=lambda: len(reserved or range(4)),
        memory_reserved=lambda gpu: reserved[gpu],
    )
    distributed = types.SimpleNamespace(is_initialized=lambda: rank is not None, get_rank=lambda: rank)
    monkeypatch.setattr(
        process, "os", types.SimpleNamespace(environ={"CUDA_VISIBLE_DEVICES": "0,1,2,3", **variables})
    )
    monkeypatch.setattr(
        process, "sys", types.SimpleNamespace(modules={"torch.cuda": cuda, "torch.distributed": distributed})
    )
    assert process.current_gpu() == expected


class Wait(Exception):
    pass


def give_up():
    raise Wait


@given(st.lists(st.tuples(st.integers(1, 6), st.booleans(), st.booleans()), max_size=25))
def test_the_pool_never_holds_more_than_its_limit_or_lends_a_decoder_twice(steps):
    class Decoder:
        def __init__(self, size):
            self.size = size
            alive.append(size)

        def __del__(self):
            alive.remove(self.size)

    pool, alive, held, set_aside = DecoderPool(16), [], [], 0
    pool._changed.wait = lambda seconds: None
    for size, is_for_good, ends_one in steps:
        lease = pool.lease(size, size, give_up)
        try:
            if is_for_good:
                pool.set_aside(size, give_up)
                set_aside += size
            else:
                entry = lease.__enter__()
                entry.decoder = entry.decoder or Decoder(size)
                assert entry.decoder.size == size
                assert all(entry is not other for _, other in held)
                held.append((lease, entry))
        except Wait:
            assert held, "it would wait for ever"
        except DeviceError:
            assert set_aside + size > 16
        assert sum(alive) + set_aside <= 16
        if ends_one and held:
            held.pop(0)[0].__exit__(None, None, None)


def test_many_sessions_of_one_kind_leave_dali_room_for_other_kinds():
    memory = DaliMemory(DecoderPool(270), 270, most_of_a_kind=7)
    with contextlib.ExitStack() as sessions:
        with pytest.raises(Wait):
            for _ in range(14):
                sessions.enter_context(memory.lease("common", 10, 1, give_up))
        for kind in range(5):
            sessions.enter_context(memory.lease(kind, 10, 1, give_up))
        with pytest.raises(ShareFull):
            sessions.enter_context(memory.lease("one too many", 10, 1, give_up))


@pytest.mark.parametrize("codec", damage_test.CODECS)
@pytest.mark.parametrize("damage", [damage_test.overwrite_body, damage_test.flip_header_bit])
def test_each_clip_of_the_damage_test_decodes_differently_from_the_intact_one(codec, damage):
    def decoded(clip):
        return [frame.to_ndarray().tobytes() for frame in sequential(clip)]

    clips = damage_test.damaged_clips(codec, damage, Heartbeat())
    assert len(set(clips)) == 3
    assert all(decoded(clip) != decoded(damage_test.intact_clip(codec)) for clip in clips)


def test_a_session_waits_for_memory_until_another_is_done():
    pool, is_waiting, order = DecoderPool(10), threading.Event(), []

    def second():
        with pool.lease("b", 6, is_waiting.set):
            order.append("b")

    with pool.lease("a", 6, give_up):
        (thread := threading.Thread(target=second)).start()
        is_waiting.wait()
        order.append("a")
    thread.join()
    assert order == ["a", "b"]


@pytest.mark.parametrize("codec", ["h264", "hevc", "vp9", "av1"])
def test_the_hardest_test_clip_has_every_trait(codec):
    data = testclip.encoded(testclip.Traits(codec, True, True, True, codec in ("vp9", "av1")))
    frames = list(sequential(data))
    assert (frames[0].height, frames[0].width) == (238, 250)
    assert frames[0].colorspace == 1
    assert frames[0].format.components[0].bits == (8 if codec == "vp9" else 10)
    assert data[4:8] == b"ftyp"
    if splitter := {"vp9": "vp9_superframe_split", "av1": "av1_frame_split"}.get(codec):
        with av.open(io.BytesIO(data)) as container:
            split = av.BitStreamFilterContext(splitter, container.streams.video[0])
            assert sum(len(split.filter(packet)) for packet in container.demux() if packet.size) > len(frames)


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ("bframes=0", 0),
        ("bframes=3", 2),
        ("nal-hrd=vbr:vbv-maxrate=500:vbv-bufsize=500:sar=7/5:chromaloc=1:b-pyramid=none", 1),
    ],
)
def test_the_declared_reordering_is_read_as_ffmpeg_reads_it(params, expected):
    with av.open(io.BytesIO(numbered.encode(frames=4, colorspace=1, params=params))) as container:
        context = container.streams.video[0].codec_context
        parser = header_parser_for("h264", context.extradata)
        parser.read(bytes(next(container.demux())))
        assert parser.coding().reorder == context.reorder_depth == expected


class Bt601Only(PyAV):
    name, accelerated = "device", True

    def decode(self, video, runs, gpu):
        for number, frame in video.frames(runs):
            frame.colorspace = 6
            yield number, frame


class WithoutHevc(Bt601Only):
    def decode(self, video, runs, gpu):
        if video.index.info.codec == "hevc":
            raise sureframe.BackendError("unsupported_codec", "there is no such decoder")
        return video.frames(runs)


@pytest.mark.parametrize(
    ("backend", "bad", "reason"),
    [
        (Bt601Only(), {"codec": "libx265", "colorspace": 1}, "mismatch"),
        (WithoutHevc(), {"codec": "libx265"}, "unsupported_codec"),
    ],
)
def test_a_users_backend_that_fails_one_codecs_self_test_stays_on_for_the_others(backend, bad, reason):
    decoder = sureframe.Decoder(backends=[backend, "pyav"], isolate=False)
    for clip in range(10):
        found = decoder.sample(numbered.encode(frames=3, clip=clip, **bad), [2])
        assert numbers(found.frames) == [2]
        assert found.attempts[0].reason == reason
    assert decoder.sample(numbered.encode(frames=3), [2]).backend == "device"
    assert decoder.quarantine.entries(None) == []


def test_samples_that_fail_together_pause_a_backend_only_once(monkeypatch):
    clock = types.SimpleNamespace(monotonic=lambda: 0.0, perf_counter=float)
    monkeypatch.setattr(breaker, "time", clock)
    circuit, backend = breaker.CircuitBreaker(), UserBackend(Bt601Only(), None)
    for sample in range(28):
        circuit.failed_on_intact_file(
            breaker.Attempt("device", Reason.DECODE_FAILED, ""), "h264", str(sample), 0
        )
    assert circuit.why_off(backend, "h264").reason == "circuit_open"
    clock.monotonic = lambda: 30.1
    assert circuit.why_off(backend, "h264") is None
