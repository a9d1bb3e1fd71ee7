"""What the CPU would mask, a GPU masks too. dali runs on an imitation of its GPU operator."""

import threading

import pytest

import sureframe
from sureframe.backends.cuda import decode_errors

import damaging
import numbered
import standin
from truth import GOOD, numbers

H264 = damaging.noisy("libx264")
HEVC = damaging.noisy("libx265")


@pytest.fixture(autouse=True)
def known(driver, imitation):
    driver.learn(H264)
    driver.learn(HEVC)


@pytest.fixture(scope="module")
def cpu():
    return sureframe.Decoder(backends=["pyav"], isolate=False, index_cache=False)


@pytest.fixture(scope="module")
def damaged(cpu):
    """Files in which the CPU masks a frame."""
    copies = [copy for intact in (H264, HEVC) for copy in damaging.damaged_copies(intact, 24)]
    return [copy for copy in copies if damaging.compare(cpu, cpu, copy)[0]]


def reasons(clip):
    return [attempt.reason for attempt in clip.attempts]


@pytest.mark.parametrize("backend", ["dali", "nvdec"])
def test_with_a_status_the_gpu_takes_intact_files_and_passes_no_damage(driver, cpu, damaged, backend):
    with sureframe.Decoder(backends=[backend, "pyav"], gpu_sessions=4, index_cache=False) as decoder:
        assert [decoder.sample(intact, 8).backend for intact in (H264, HEVC)] == [backend] * 2
        # Damaged neighbours in the same worker don't send an intact file to the CPU.
        sources = [source for copy in damaged for source in (copy, H264)]
        driver.state.errors_reported = 0
        batch = decoder.sample_batch(sources, 8)
        expected = cpu.sample_batch(sources, 8)
        assert len(damaged) > 10
        assert batch.mask.equal(expected.mask)
        assert batch.indices.equal(expected.indices)
        assert batch.backends == ["pyav", backend] * len(damaged)
        assert decoder.stats.fallbacks[backend]["may_miss_damage"] == 0
        assert driver.state.errors_reported > 5, "the damage must have reached the GPU"
        assert {entry.status for entry in decoder.quarantine.entries(None)} == {"degraded"}
        driver.fail("cuvidGetDecodeStatus", standin.UNKNOWN, times=1)
        assert reasons(decoder.sample(H264, 8)) == ["damaged"], "a status that can't be had is no good sign"
        assert [worker.context_flags for worker in driver.workers()] == [4], "its waits sleep"


def test_without_a_status_the_gpu_gets_only_files_that_the_cpu_has_vouched_for(
    driver, cpu, damaged, events, tmp_path
):
    driver.state.reports_status = 0
    (scanned := tmp_path / "scanned.mp4").write_bytes(H264)
    sureframe.scan(
        scanned, quarantine=tmp_path / "ledger", depth="full", isolate=False, index_cache=tmp_path / "index"
    )
    with sureframe.Decoder(schedule="ordered", index_cache=tmp_path / "index") as decoder:
        for intact in (H264, HEVC):
            assert reasons(decoder.sample(intact, 8)) == ["may_miss_damage"] * 2
        assert {damaging.compare(decoder, cpu, copy)[1] for copy in damaged} == {0}
        assert set(decoder.stats.samples) == {"pyav"}
        assert decoder.sample(scanned, 8).backend == "dali"
    assert [(event["backend"], event["codec"]) for event in events("backend_untrusted")] == [
        (backend, codec) for codec in ("h264", "hevc") for backend in ("dali", "nvdec")
    ]


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [(GOOD / "vp9.webm", {"isolate": True}, "no errors in vp9"), (H264, {"isolate": False}, "isolate")],
    ids=["vp9", "in process"],
)
def test_where_no_error_could_be_seen_only_trust_gpu_lets_a_file_in(driver, on_nvdec, source, options, words):
    (attempt,) = on_nvdec(trust_gpu=False, **options).sample(driver.learn(source), 2).attempts
    assert attempt.reason == "may_miss_damage"
    assert words in attempt.message
    assert driver.workers() == []
    assert on_nvdec(trust_gpu=True).sample(source, 2).backend == "nvdec"


def test_an_install_with_no_compiler_says_so_once(on_nvdec, events, monkeypatch, tmp_path):
    monkeypatch.setattr(decode_errors, "LIBRARY", tmp_path / "absent.so")
    decoder = on_nvdec(trust_gpu=False, isolate=True)
    assert [reasons(decoder.sample(H264, 2)) for _ in range(2)] == [["may_miss_damage"]] * 2
    (warning,) = events("backend_untrusted")
    assert "C compiler" in warning["message"]


def test_a_dropped_picture_is_noticed_even_in_memory_that_held_the_same_keyframe(on_nvdec, monkeypatch):
    from standin import dali_operator

    decoder = on_nvdec(backends=["dali", "nvdec", "pyav"])
    for _ in range(5):  # The last of these is no longer spot-checked.
        assert decoder.sample(H264, [7]).backend == "dali"
    pictures = dali_operator._pictures
    monkeypatch.setattr(
        dali_operator, "_pictures", lambda *given: {n: one for n, one in pictures(*given).items() if n != 1}
    )
    clip = decoder.sample(H264, [7])
    assert reasons(clip) == ["damaged", "damaged"]
    assert numbers(clip.frames) == [7]


def test_damage_that_only_a_spot_check_finds_is_masked_and_ends_the_trust(driver, cpu, damaged, events):
    missed = next(
        copy for copy in damaged if not cpu.probe(copy).damage and not cpu.sample(copy, [19]).mask.all()
    )
    driver.store(missed)  # Now the stand-in decodes it with no error.
    with sureframe.Decoder(schedule="ordered", index_cache=False) as decoder:
        assert decoder.sample(missed, [19]).mask.tolist() == [False]
        assert reasons(decoder.sample(H264, 8)) == ["may_miss_damage"]
    assert [event["backend"] for event in events("backend_untrusted")] == ["dali"]


def test_monochrome_h264_is_left_to_the_cpu(on_nvdec):
    clip = on_nvdec(backends=["dali", "nvdec", "pyav"]).sample(numbered.encode(frames=4, pix_fmt="gray"), [3])
    assert reasons(clip) == ["unsupported_format"] * 2
    assert "monochrome" in clip.attempts[0].message


def test_both_backends_share_one_budget_of_sessions(driver, on_nvdec, monkeypatch):
    from sureframe.worker.decoding import PlanDecoder

    handle, lock, running, counts = PlanDecoder.decode, threading.Lock(), [], []

    def counting(*given):
        with lock:
            running.append(None)
            counts.append(len(running))
        try:
            return handle(*given)
        finally:
            running.pop()

    monkeypatch.setattr(PlanDecoder, "decode", counting)
    driver.state.fps_1080p = 10
    sources = [H264, driver.learn(GOOD / "hevc_open_gop.mkv")] * 4
    batch = on_nvdec(backends=["dali", "nvdec"], gpu_sessions=2, crop=64).sample_batch(sources, [15])
    assert set(batch.backends) == {"dali", "nvdec"}
    assert max(counts) == 2
