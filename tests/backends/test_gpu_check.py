"""The GPU check asks of dali only what a perfect GPU would give. Everything up to DALI's own decoding runs here."""

import json
import os
import sys

import pytest

from sureframe.backends import dali, testclip
from sureframe.backends.headers import HeaderRewriter
from sureframe.backends.remux import remux
from sureframe.media.decode.plan import plan
from sureframe.storage.heartbeat import Heartbeat

from truth import REPO, needs_no_gpu, run


@pytest.fixture(autouse=True)
def benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(REPO / "benchmarks")


def require_accepted(data):
    video = testclip.open_bytes(data, Heartbeat())
    index = video.index
    frames = range(index.info.num_frames)
    dali.Dali("dali").check(index, frames)
    with video.packet_decoder() as packet_decoder:
        headers = HeaderRewriter(packet_decoder, index, full_range=True)
        dali.require_reusable_size(index.info.codec, headers.size)
        for one in plan(index, frames):
            remux(packet_decoder, index, [one], headers, allow_hidden=False)
    return index.info


def test_dali_accepts_each_clip_that_the_check_requires_of_it():
    import gpu_pixels
    import gpu_sessions

    makers = gpu_pixels.clip_makers()
    clips = [*(makers[name]() for name in gpu_pixels.REQUIRED["dali"]), *gpu_sessions.mixed_clips("dali")]
    assert {require_accepted(clip).codec for clip in clips} == dali.GPU_CODECS


def test_the_timing_clips_are_tagged_bt709_and_accepted(tmp_path, monkeypatch):
    import footage
    import gpu_timing

    monkeypatch.setattr(footage, "FOLDER", tmp_path)
    name, (source, encoder, _, _, gop) = list(gpu_timing.CLIPS.items())[-1]
    monkeypatch.setitem(gpu_timing.CLIPS, name, (source, encoder, 90, 12, gop))
    assert require_accepted(gpu_timing.timing_clip(name).read_bytes()).color_matrix == "bt709"


@needs_no_gpu
def test_the_check_first_says_that_the_drivers_decoder_doesnt_load(tmp_path):
    command = ["sh", REPO / "benchmarks" / "gpu_check.sh", "--json", tmp_path / "results.json"]
    if (REPO / "gpu-pack").exists():
        command[:2] = [sys.executable, REPO / "benchmarks" / "gpu_check.py"]
    assert (
        "libnvcuvid.so.1 doesn't load" in run(command, 1, env={**os.environ, "PYTHON": sys.executable}).stdout
    )
    assert list(json.loads((tmp_path / "results.json").read_text())) == ["The driver's libraries"]
