"""However frames are asked for, they are the same frames. The truth is the number drawn in each."""

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import sureframe
from sureframe.api.decoder import reader_of
from sureframe.routing.shared import Runtime

from sounds import with_sound
from truth import GOOD, numbers, write

NAMES = ["h264.mp4", "h264_open_gop.mp4", "h264_raw.h264", "hevc.ts", "mpeg4_b_frames.avi", "vp9.webm"]
SAMPLERS = [
    5,
    [7, 3, 3, -1],
    sureframe.Window(3, stride=2, at=0.5),
    sureframe.Timestamps([0.2, 99]),
    sureframe.Views(sureframe.Uniform(2), 2),
    lambda info: [info.num_frames // 2, 1],
]
PICTURES = [{}, {"size": (72, 128), "fit": "stretch"}, {"size": lambda info: (60, 100), "fit": "stretch"}]
VALUES = [
    {},
    {"dtype": torch.uint16},
    {"dtype": torch.float32},
    *(
        {"dtype": dtype, "mean": (0.4, 0.5, 0.6), "std": (0.2, 0.3, 0.25)}
        for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    ),
]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    with_audio = write(tmp_path_factory.mktemp("audio") / "a.mp4", with_sound("mp4", "aac"))
    return [*(GOOD / name for name in NAMES), with_audio]


@pytest.fixture(scope="module")
def on_shared_workers():
    """Puts a decoder on workers that all the examples share, since starting them would take most of the time."""
    runtime = Runtime()

    def share(decoder):
        reader_of(decoder).engine.runtime = runtime
        return decoder

    yield share
    runtime.close()


def of_clip(clip):
    return clip.frames, clip.indices, clip.timestamps, clip.mask, clip.audio


def of_row(batch, row):
    audio = None if batch.audio is None else batch.audio[row][:, : batch.audio_lengths[row]]
    return batch.frames[row], batch.indices[row], batch.timestamps[row], batch.mask[row], audio


def of_item(item):
    return item["frames"], item["indices"], item["timestamps"], item["mask"], item.get("audio")


def assert_same(found, expected, path):
    for one, other in zip(found, expected, strict=True):
        assert (one is None) == (other is None), path
        assert one is None or (one.dtype == other.dtype and one.equal(other)), path


def numbers_in(frames, options):
    """The number in each frame that a decoder with those options gave."""
    by_slot = frames.movedim(options["layout"].index("C") - 4, -1).double().numpy()
    values = by_slot * options.get("std", 1) + options.get("mean", 0)
    top = 1 if frames.is_floating_point() else torch.iinfo(frames.dtype).max
    pixels = np.rint(255 * values / top).clip(0, 255).astype(np.uint8)
    return numbers(pixels.reshape(-1, *pixels.shape[-3:]))


@settings(max_examples=30, phases=[Phase.generate])
@given(
    chosen=st.lists(st.integers(0, len(NAMES)), min_size=1, max_size=4),
    sampler=st.sampled_from(SAMPLERS),
    picture=st.sampled_from(PICTURES),
    values=st.sampled_from(VALUES),
    others=st.fixed_dictionaries(
        {
            "layout": st.sampled_from(["TCHW", "CTHW", "THWC"]),
            "short": st.sampled_from(["repeat", "zeros"]),
            "audio": st.sampled_from([None, 4000]),
            "isolate": st.sampled_from([True, True, False]),
            "workers": st.integers(1, 2),
        }
    ),
)
def test_every_way_to_read_gives_the_same_result(
    files, on_shared_workers, tmp_path_factory, chosen, sampler, picture, values, others
):
    paths = [files[number] for number in chosen]
    if not picture and files[-1] in paths:
        paths = [files[-1]] * len(paths)  # Its frames are smaller than the others'.
    options = {**picture, **values, **others}
    fresh = sureframe.Decoder(**options | {"isolate": False, "index_cache": False})
    expected = [of_clip(fresh.sample(path, sampler)) for path in paths]
    for frames, indices, *_ in expected:
        shows_frame = (indices >= 0).flatten().numpy()
        assert np.array(numbers_in(frames, options))[shows_frame].tolist() == indices[indices >= 0].tolist()

    def check(found, name):
        for one, wanted in zip(found, expected, strict=True):
            assert_same(one, wanted, name)

    def rows(batches):
        return [of_row(batch, row) for batch in batches for row in range(len(batch))]

    decoder = on_shared_workers(sureframe.Decoder(**options))
    for _ in range(3):
        check([of_clip(decoder.sample(path, sampler)) for path in paths], "a repeated sample")
        check(rows([decoder.sample_batch(paths, sampler)]), "a batch")
    check(rows([decoder.sample_batch([path.read_bytes() for path in paths], sampler)]), "bytes")

    cached = on_shared_workers(sureframe.Decoder(**options, frame_cache=tmp_path_factory.mktemp("frames")))
    check(rows([cached.sample_batch(paths, sampler)]), "filling the frame cache")
    check(rows([cached.sample_batch(paths, sampler)]), "a batch of hits")
    check([of_clip(cached.sample(path, sampler)) for path in paths], "a hit")

    dataset = sureframe.VideoDataset(paths, sampler, on_error="raise", **options)
    on_shared_workers(dataset.decoder)
    check([of_item(dataset[row]) for row in range(len(paths))], "a dataset")
    for collate in ("stack", "list"):
        check(rows(sureframe.VideoLoader(dataset, len(paths), collate=collate)), "a loader")

    for window in list(decoder.windows(paths[0], 3, step=17))[:2]:
        assert_same(of_clip(window)[:4], of_clip(fresh.sample(paths[0], window.indices))[:4], "a window")
        assert numbers_in(window.frames, options) == window.indices.tolist()
