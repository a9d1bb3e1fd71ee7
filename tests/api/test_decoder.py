"""The Decoder as callers meet it: arguments, batches, errors and logging."""

import pickle
import re

import numpy as np
import pytest
import torch

import sureframe
from sureframe import AtFps, Fractions, Timestamps, Uniform, Views, Window

import kinds
from truth import BROKEN, GOOD, needs_no_gpu, numbers, python, run, shown


@pytest.mark.parametrize(
    "options",
    [
        *({"size": value} for value in (0, 1.5, (1, 2, 3), True, "256")),
        {"crop": (-1, 4)},
        {"fit": "cover"},
        {"layout": "NCHW"},
        {"dtype": torch.int32},
        {"short": "pad"},
        {"device": "gpu"},
        {"backends": ()},
        {"workers": 0},
        {"schedule": "quickest"},
        {"gpu_sessions": 0},
        {"timeout": 0},
        {"tolerance": float("nan")},
        {"on_damage": "ignore"},
        {"quarantine": "s3://bucket/ledger"},
        {"stream": -1},
        {"std": (1, 2), "dtype": torch.float32},
    ],
    ids=str,
)
def test_a_bad_option_is_refused_at_construction_by_name_and_value(options):
    name, value = next(iter(options.items()))
    with pytest.raises(ValueError, match=re.escape(f"{name}={value!r} is not allowed: ")):
        sureframe.Decoder(**options)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Uniform(0),
        lambda: Uniform(8, rule="even"),
        lambda: Uniform(8, start=5, end=5),
        lambda: Fractions([1.5]),
        lambda: Timestamps([]),
        lambda: AtFps(-1),
        lambda: Window(8, at="middle"),
        lambda: Views(Uniform(8), 0),
        lambda: sureframe.Decoder(mean=0.5),
        lambda: sureframe.Decoder(backends=["decord"]),
        lambda: sureframe.sample(GOOD / "h264.mp4", [0.5]),
    ],
)
def test_other_bad_arguments_say_what_is_allowed(make):
    with pytest.raises(ValueError, match=r"not allowed.*: \w+"):
        make()


def test_a_callers_mistake_blames_no_file(tmp_path):
    with sureframe.Decoder(quarantine=tmp_path) as decoder:
        with pytest.raises(IndexError, match="40 frames"):
            decoder.sample_batch([GOOD / "h264.mp4"], [40])
        with pytest.raises(ZeroDivisionError):
            decoder.sample(GOOD / "h264.mp4", lambda info: 1 // 0)
        assert decoder.quarantine.entries(None) == []
        assert numbers(decoder.sample(GOOD / "h264.mp4", np.array([39])).frames) == [39]


def test_a_function_of_the_info_chooses_the_sampler(decoder):
    assert numbers(decoder.sample(GOOD / "h264.mp4", lambda info: info.num_frames // 20).frames) == [0, 39]


def test_a_batch_keeps_its_order_and_zeroes_failed_rows(tmp_path):
    names = ["hevc.mp4", "mpeg4.avi", "h264_rotated_90.mov"]
    sources = [BROKEN / "web_page.mp4", *(GOOD / name for name in names), tmp_path / "absent.mp4"]
    with sureframe.Decoder(size=(72, 128), dtype=torch.float32, mean=0.5, backends="pyav") as decoder:
        batch = decoder.sample_batch(sources, [0, 11])
    assert (batch.ok.tolist(), batch.sources) == ([False, True, True, True, False], sources)
    assert [error and error.reason for error in batch.errors] == ["not_video", None, None, None, "missing"]
    assert batch.backends == [None, "pyav", "pyav", "pyav", None]
    for frames, name in zip(batch.frames[batch.ok], names, strict=True):
        assert shown((frames + 0.5) * 255) == [(0, kinds.clip_id(name)), (11, kinds.clip_id(name))]
    assert not batch.frames[~batch.ok].any()
    assert not batch.mask[~batch.ok].any()
    assert batch.indices[0].tolist() == [-1, -1]
    moved = batch.pin_memory().to("meta", torch.float16)
    assert (moved.frames.dtype, moved.indices.dtype, moved.ok.device.type) == (
        torch.float16,
        torch.int64,
        "meta",
    )


def test_each_source_may_have_its_own_request(decoder):
    batch = decoder.sample_batch([GOOD / "h264.mp4", GOOD / "vp9.webm"], [[0, 5, 10], Uniform(3)])
    assert [numbers(frames) for frames in batch.frames] == [[0, 5, 10], [0, 19, 39]]


def test_a_batch_of_nothing_good_keeps_its_shape():
    with sureframe.Decoder(size=32, crop=24) as decoder:
        assert decoder.sample_batch([b"", b""], Views(Window(4), 3)).frames.shape == (2, 3, 4, 3, 24, 24)
        assert len(decoder.sample_batch([], 4)) == 0


def test_mixed_shapes_name_the_option_to_set(decoder):
    with pytest.raises(ValueError, match=r"256x144 and 255x143: set crop= or size="):
        decoder.sample_batch([GOOD / "h264.mp4", GOOD / "vp9_odd_size.webm"], 2)
    with pytest.raises(ValueError, match="max_frames="):
        decoder.sample_batch([GOOD / "h264.mp4", GOOD / "mpeg4.avi"], AtFps(10))


def test_errors_and_results_pickle(decoder):
    with pytest.raises(sureframe.VideoError) as caught:
        decoder.sample(BROKEN / "zeros.mp4", 1)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), copy.reason, str(copy)) == (sureframe.VideoError, "not_video", str(caught.value))
    assert numbers(pickle.loads(pickle.dumps(decoder.sample(GOOD / "h264.mp4", [4]))).frames) == [4]


@needs_no_gpu
def test_without_a_gpu_it_works_says_why_once_and_blames_no_file(tmp_path, events):
    with sureframe.Decoder(quarantine=tmp_path) as decoder:
        for _ in range(3):
            clip = decoder.sample(GOOD / "h264.mp4", 2)
            assert (clip.backend, [attempt.backend for attempt in clip.attempts]) == (
                "pyav",
                ["dali", "nvdec"],
            )
        assert (decoder.stats.samples, decoder.stats.fallbacks["nvdec"]) == ({"pyav": 3}, {"no_gpu": 3})
        assert decoder.stats.seconds["pyav"] > 0
    assert [event["backend"] for event in events("backend_off")] == ["dali", "nvdec"]
    assert not list(tmp_path.iterdir())


@needs_no_gpu
@pytest.mark.parametrize("options", [{"device": "cuda"}, {"backends": ["nvdec"]}])
def test_a_broken_environment_raises_at_once(options):
    with pytest.raises(sureframe.BackendError, match="no_gpu"):
        sureframe.Decoder(**options).sample_batch([GOOD / "h264.mp4"], 2)


def test_the_library_leaves_stdout_and_logging_alone():
    code = """
        import logging, structlog, sureframe
        assert not {"torch", "av", "nvidia.dali"} & set(sys.modules)
        sureframe.probe(sys.argv[1])
        assert not {"torch", "nvidia.dali"} & set(sys.modules)
        sureframe.Decoder(crop=8).sample_batch([sys.argv[1], b"<html>"], 2)
        assert not structlog.is_configured() and not logging.root.handlers
        assert not sys.modules["torch"].cuda.is_initialized() and "nvidia.dali" not in sys.modules
    """
    done = run(python(code, GOOD / "h264.mp4"))
    assert done.stdout == ""
    assert "event='quarantined'" in done.stderr
