"""Faults of a GPU backend, injected through the Backend protocol."""

import tempfile
import types

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

import sureframe
from sureframe.backends.cuda import driver
from sureframe.routing import breaker

import kinds
import numbered
from faults import MESSAGES, Faulty
from truth import BROKEN, GOOD, needs_no_gpu, numbers, python, run, sequential, shown

H264, HEVC = GOOD / "h264.mp4", GOOD / "hevc.mp4"
LASTING = [
    fault
    for fault, (_, reason) in MESSAGES.items()
    if reason in ("no_gpu", "no_nvcuvid", "cuda_in_worker", "poisoned_context")
]


@pytest.fixture
def clock(monkeypatch):
    now = types.SimpleNamespace(value=0.0)
    monkeypatch.setattr(
        breaker, "time", types.SimpleNamespace(monotonic=lambda: now.value, perf_counter=float)
    )
    return now


def with_gpu(folder, *script, isolate=False, fallback=("pyav",), **options):
    gpu = Faulty(folder, *script, name="gpu", accelerated=True, **options)
    return gpu, sureframe.Decoder(backends=(gpu, *fallback), isolate=isolate, quarantine=f"{folder}/ledger")


def outcome(decoder, source=H264):
    clip = decoder.sample(source, [3, 25])
    assert numbers(clip.frames) == [3, 25]
    return clip.attempts[0].reason if clip.attempts else clip.backend


@pytest.mark.parametrize("fault", LASTING)
def test_a_lasting_fault_turns_the_backend_off_with_one_warning(tmp_path, events, fault):
    gpu, decoder = with_gpu(tmp_path, fault, "fine")
    assert [outcome(decoder, source) for source in (H264, HEVC, H264)] == [MESSAGES[fault][1]] * 3
    (warning,) = events("backend_off")
    assert (warning["log_level"], bool(warning["fix"]), len(gpu.calls)) == ("warning", True, 1)
    assert decoder.quarantine.entries(None) == []


@pytest.mark.parametrize("fault", ["memory", "bad_alloc"])
def test_out_of_memory_backs_off_and_tries_again(tmp_path, clock, fault):
    gpu, decoder = with_gpu(tmp_path, fault, "fine")
    assert (outcome(decoder), outcome(decoder), len(gpu.calls)) == ("out_of_memory", "out_of_memory", 1)
    clock.value += 60
    assert outcome(decoder) == "gpu"


def test_repeated_failures_open_the_circuit_for_a_while(tmp_path, clock):
    gpu, decoder = with_gpu(tmp_path, "packet")
    found = [outcome(decoder, numbered.encode(frames=26, clip=clip, size=(72, 128))) for clip in range(10)]
    assert found == ["decode_failed"] * 8 + ["circuit_open"] * 2
    gpu.follow("fine")
    clock.value += 60
    assert outcome(decoder) == "gpu"


def test_a_file_that_only_the_gpu_refuses_goes_straight_to_the_cpu_next_time(tmp_path):
    gpu, decoder = with_gpu(tmp_path, "profile", "fine")
    assert outcome(decoder) == "unsupported_format"
    gpu, later_run = with_gpu(tmp_path, "fine")
    assert (outcome(later_run), gpu.calls, outcome(later_run, HEVC)) == ("decode_failed", [], "gpu")
    assert H264 not in later_run.quarantine


@pytest.mark.parametrize("fallback", [("pyav",), ()])
def test_wrong_frames_in_the_self_test_are_replaced_by_the_cpus_and_end_that_codec(
    tmp_path, events, fallback
):
    _, decoder = with_gpu(tmp_path, "next_frame", "fine", in_self_test=True, fallback=fallback)
    assert [outcome(decoder, source) for source in (H264, H264, HEVC)] == ["mismatch", "mismatch", "gpu"]
    assert [(event["codec"], event["reason"]) for event in events("backend_off")] == [("h264", "mismatch")]


@pytest.mark.parametrize("fallback", [("pyav",), ()])
def test_one_file_that_mismatches_goes_to_the_cpu_and_a_second_ends_that_codec(tmp_path, events, fallback):
    gpu, decoder = with_gpu(tmp_path, "next_frame", "fine", fallback=fallback)
    others = [numbered.encode(clip=clip) for clip in (1, 2)]
    assert [outcome(decoder, source) for source in (H264, H264, others[0])] == ["mismatch", "mismatch", "gpu"]
    assert (len(events("spot_check_failed")), events("backend_off")) == (1, [])
    gpu.follow("next_frame", "fine")
    assert [outcome(decoder, source) for source in (*others, HEVC)] == ["mismatch", "mismatch", "gpu"]
    assert [(event["codec"], event["reason"]) for event in events("backend_off")] == [("h264", "mismatch")]


def test_one_mismatch_ends_the_codec_if_the_self_test_now_fails_too(tmp_path, events):
    gpu, decoder = with_gpu(tmp_path, "fine")
    assert outcome(decoder) == "gpu"
    gpu.decode = lambda video, runs, gpu: (
        (number, next(sequential(HEVC))) for number, _ in video.frames(runs)
    )
    assert outcome(decoder) == "mismatch"
    assert [event["codec"] for event in events("backend_off")] == ["h264"]


@needs_no_gpu
@pytest.mark.parametrize(
    ("options", "warns"), [({}, False), ({"backends": ["nvdec", "pyav"]}, True), ({"trust_gpu": True}, True)]
)
def test_a_machine_with_no_gpu_is_warned_only_if_one_was_asked_for(events, options, warns):
    assert sureframe.Decoder(isolate=False, **options).sample(H264, 1).attempts[-1].reason == "no_gpu"
    assert any(event["log_level"] == "warning" for event in events("backend_off")) == warns


def test_later_samples_are_spot_checked_too(tmp_path):
    _, decoder = with_gpu(tmp_path, *["fine"] * 10, "next_frame")
    backends = [decoder.sample(H264, [3]).backend for _ in range(60)]
    assert backends[:10] + backends[-5:] == ["gpu"] * 10 + ["pyav"] * 5


@pytest.mark.parametrize(("fault", "reason"), [("segfault", "crash"), ("too_few", "decode_failed")])
def test_a_gpu_worker_that_dies_or_skips_frames_blames_no_file(tmp_path, fault, reason):
    _, decoder = with_gpu(tmp_path, fault, isolate=True)
    with decoder:
        assert outcome(decoder) == reason
        assert decoder.quarantine.entries() == []


def test_one_worker_serves_the_gpu(tmp_path):
    gpu = Faulty(tmp_path, "fine", accelerated=True)
    with sureframe.Decoder(backends=[gpu], workers=3, gpu_sessions=3) as decoder:
        assert decoder.sample_batch([H264] * 6, 2).ok.all()
    assert len(set(gpu.calls)) == 1


def test_a_driver_without_its_video_library_is_told_apart(monkeypatch):
    monkeypatch.setattr(driver, "NVCUVID", "libabsent.so.1")
    with pytest.raises(sureframe.BackendError, match="no_nvcuvid"):
        driver.require_nvcuvid()


def test_a_fork_of_a_process_that_used_cuda_is_noticed_without_touching_cuda():
    code = """
        import ctypes, os, types
        from sureframe.backends.cuda import driver
        from sureframe.backends.cuda import process
        ctypes.CDLL = lambda *_: types.SimpleNamespace(cuDeviceGetCount=lambda _: 0, cuInit=lambda _: os._exit(1))
        if not os.fork():
            try:
                driver.properties(0)
            except Exception as error:
                print(error.reason, flush=True)
            os._exit(0)
        os.wait()
        print(process.in_bad_fork())
    """
    assert run(python(code)).stdout.split() == ["cuda_in_worker", "False"]


class _Attempts(torch.utils.data.Dataset):
    decoder = sureframe.Decoder(device="cuda")

    def __getitem__(self, index):
        clip = self.decoder.sample(H264, [index])
        return (
            [str(attempt.reason) for attempt in clip.attempts],
            clip.frames.device.type,
            numbers(clip.frames),
        )


def test_a_dataloader_worker_passes_over_the_gpu_and_keeps_frames_on_the_cpu():
    loader = torch.utils.data.DataLoader(
        _Attempts(), None, sampler=[7], num_workers=1, multiprocessing_context="fork"
    )
    assert list(loader) == [[["cuda_in_worker"] * 2, "cpu", [7]]]


class Orchestrator(RuleBasedStateMachine):
    """Whatever two GPU backends do, a sample is right or a typed error, and no good file is quarantined."""

    faults = st.sampled_from(["fine", "fine", "bad_alloc", "too_few", *MESSAGES])
    names = st.sampled_from(["h264.mp4", "hevc.mp4", "vp9.webm", "h264_b_frames.avi", "zeros.mp4"])

    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.gpus = [Faulty(self.folder.name, "fine", name=name, accelerated=True) for name in ("one", "two")]
        options = {"isolate": False, "size": (36, 64), "workers": 1}
        self.decoders = [sureframe.Decoder(backends=[*self.gpus, *cpu], **options) for cpu in (["pyav"], [])]

    @rule(gpu=st.integers(0, 1), script=st.lists(faults, min_size=1, max_size=3))
    def inject(self, gpu, script):
        self.gpus[gpu].follow(*script)

    @rule(names=st.lists(names, min_size=1, max_size=3), frame=st.integers(0, 39), has_cpu=st.booleans())
    def sample(self, names, frame, has_cpu):
        sources = [(GOOD if name in kinds.GOOD else BROKEN) / name for name in names]
        try:
            batch = self.decoders[not has_cpu].sample_batch(sources, [frame])
        except sureframe.BackendError:
            assert not has_cpu
            return
        for name, frames, error in zip(names, batch.frames, batch.errors, strict=True):
            if error is None:
                assert shown(frames) == [(frame, kinds.clip_id(name))]
            elif name in kinds.GOOD:
                assert (type(error), has_cpu) == (sureframe.BackendError, False)
            else:
                assert error.reason == "not_video"

    @invariant()
    def blames_only_the_bad_file(self):
        blamed = {entry.source for decoder in self.decoders for entry in decoder.quarantine.entries()}
        assert blamed <= {str(BROKEN / "zeros.mp4")}

    def teardown(self):
        self.folder.cleanup()


TestOrchestrator = Orchestrator.TestCase
TestOrchestrator.settings = settings(max_examples=25, stateful_step_count=15)
