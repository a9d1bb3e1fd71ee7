"""A reader beside a GPU. torch's tensors are on the CPU here."""

from sureframe import VideoReader
from sureframe.compat import decord, installing

import numbered
from truth import numbers

VIDEO = numbered.encode(frames=30)


def test_a_reader_takes_jumps_and_loops_on_a_gpu(driver):
    options = {"backends": ["nvdec", "pyav"], "isolate": False, "trust_gpu": True, "schedule": "ordered"}
    reader = VideoReader(driver.learn(VIDEO), device="cuda", **options)
    clip = reader[[25, 3]]
    assert (clip.backend, numbers(clip.frames)) == ("nvdec", [25, 3])
    assert numbers(list(reader)) == list(range(30))


def test_decord_reads_on_either_device(driver, monkeypatch):
    monkeypatch.setitem(installing.options_for, "decord", {"isolate": False})
    for context in (decord.cpu(), decord.gpu()):
        assert numbers(decord.VideoReader(VIDEO, context).get_batch([25, 3]).asnumpy()) == [25, 3]
