"""Damage in a long file is found from the GOPs around it, with the result that a full count gives."""

import functools

import numpy as np
import pytest

import sureframe
from sureframe.media.container import sample_table
from sureframe.media.decode import local_damage

import numbered
from truth import numbers, rgb, sequential, write

OPTIONS = {"layout": "THWC", "isolate": False, "backends": "pyav"}
SIZE = (48, 64)
FRAMES = 320
GOP = 5
GRAIN = np.random.default_rng(0).integers(0, 255, (61, 24, 64, 3), np.uint8)
KINDS = {
    "h264": ("libx264", {"bframes": 2}),
    "h264, open GOPs": ("libx264", {"bframes": 3, "params": "open-gop=1"}),
    "hevc": ("libx265", {"bframes": 3}),
    "vp9": ("libvpx-vp9", {}),
    "av1": ("libsvtav1", {"size": (64, 64), "gop": 8}),
}


@pytest.fixture(autouse=True)
def small_files_use_their_tables(monkeypatch):
    monkeypatch.setattr(sample_table, "is_worthwhile", lambda demuxer: demuxer.format == "mov")


@functools.cache
def intact(kind, container="mp4"):
    codec, options = KINDS[kind]
    options = {"size": SIZE, "gop": GOP, **options}

    def picture(number):
        frame = numbered.draw(number, size=options["size"])
        frame[-24:] = GRAIN[number % len(GRAIN)]
        return frame

    data = numbered.encode(container, codec, FRAMES, picture=picture, **options)
    return data, np.stack([rgb(frame) for frame in sequential(data)])


def by_count(data):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(local_damage, "with_damage", lambda *_: None)
        return sureframe.sample(data, lambda info: info.num_frames, index_cache=False, **OPTIONS)


def check(data, pixels, folder, rng):
    """Read a few frames and then all, and hold them to a full count. Returns how the frames ended up numbered."""
    expected = by_count(data)
    count = len(expected.frames)
    path = write(folder / "damaged", data)
    masked = np.flatnonzero(~expected.mask)
    near = np.clip(rng.choice(masked if len(masked) else count) + rng.integers(-GOP, GOP, 3), 0, count - 1)
    first = sureframe.sample(path, near.tolist(), index_cache=folder, **OPTIONS)
    whole = sureframe.sample(path, list(range(count)), index_cache=folder, **OPTIONS)
    assert (whole.info.num_frames, whole.info.damaged_frames) == (count, expected.info.damaged_frames)
    assert whole.mask.tolist() == expected.mask.tolist()
    assert whole.indices.tolist() == expected.indices.tolist()
    assert whole.timestamps.tolist() == expected.timestamps.tolist()
    assert np.array_equal(whole.frames[whole.mask], expected.frames[expected.mask])
    if pixels is not None:
        for clip in (first, whole):
            assert np.array_equal(clip.frames[clip.mask], pixels[clip.indices[clip.mask].numpy()])
    return whole.info.numbering


def zeroed(data, ordinal, offset, length):
    at, size = numbered.packet_spans(data)[ordinal]
    return numbered.overwrite(data, at + int(offset * size), bytes(length))


@pytest.mark.parametrize("kind", KINDS)
def test_zeros_give_the_numbers_and_masks_of_a_full_count(tmp_path_factory, kind):
    data, pixels = intact(kind)
    rng = np.random.default_rng(0)
    found = []
    for ordinal, offset, length in [
        (8 * GOP, 0, 600),
        (int(rng.integers(30, FRAMES - 30)), rng.random(), 2048),
    ]:
        found.append(check(zeroed(data, ordinal, offset, length), pixels, tmp_path_factory.mktemp("a"), rng))
    assert found == ["table", "table"]


@pytest.mark.parametrize("kind", ["h264, open GOPs", "hevc"])
def test_junk_gives_the_numbers_and_masks_of_a_full_count(tmp_path, kind):
    data, _ = intact(kind)
    rng = np.random.default_rng(1)
    at, _ = numbered.packet_spans(data)[int(rng.integers(30, FRAMES - 30))]
    assert check(numbered.overwrite(data, at, rng.bytes(300)), None, tmp_path, rng) == "table"


def test_only_the_damaged_gop_is_decoded_in_full(tmp_path, monkeypatch):
    decoded = []
    decode_all = local_damage.decode_all

    def noting(*arguments, **options):
        seen = decode_all(*arguments, **options)
        decoded.append(len(seen.kinds))
        return seen

    monkeypatch.setattr(local_damage, "decode_all", noting)
    path = write(tmp_path / "a.mp4", zeroed(intact("h264")[0], 81, 0.5, 16))
    for _ in range(2):
        clip = sureframe.sample(path, [7, 80, 84, 200], index_cache=tmp_path, **OPTIONS)
        assert (clip.mask.tolist(), clip.info.numbering) == ([True, True, False, True], "table")
        assert numbers(clip.frames[clip.mask]) == [7, 80, 200]
    assert decoded == [GOP + 3]


def test_zeros_are_found_before_other_frames_are_decoded_in_vain(tmp_path, pictures_decoded):
    path = write(tmp_path / "a.mp4", zeroed(intact("h264")[0], 300, 0.5, 16))
    counts = []
    for wanted in ([0, 300], [0, 50, 100, 150, 300]):
        pictures_decoded.clear()
        clip = sureframe.sample(path, wanted, index_cache=False, **OPTIONS)
        assert numbers(clip.frames[clip.mask]) == wanted[:-1]
        counts.append(len(pictures_decoded))
    assert counts[1] == counts[0] + 3


@pytest.mark.parametrize(("places", "numbering"), [(5, "table"), (12, "count")])
def test_a_read_may_meet_damage_in_many_places(tmp_path, places, numbering):
    data, pixels = intact("h264")
    for place in range(places):
        data = zeroed(data, 31 + 4 * GOP * place, 0.5, 16)
    clip = sureframe.sample(data, FRAMES, index_cache=False, **OPTIONS)
    assert (clip.info.numbering, clip.mask.tolist()) == (numbering, by_count(data).mask.tolist())
    assert np.array_equal(clip.frames[clip.mask], pixels[clip.mask])


def test_windows_go_on_through_damage():
    data = zeroed(intact("h264")[0], 150, 0.5, 2000)
    with sureframe.Decoder(index_cache=False, **OPTIONS) as decoder:
        batches = list(decoder.windows(data, GOP, GOP))
    mask = np.concatenate([batch.mask.flatten() for batch in batches])
    frames = np.concatenate([batch.frames.reshape(-1, *SIZE, 3) for batch in batches])
    assert mask.tolist() == by_count(data).mask.tolist()
    assert numbers(frames[mask]) == np.flatnonzero(mask).tolist()


@pytest.mark.parametrize(("length", "numbering"), [(16, "scan"), (4096, "count")])
def test_a_matroska_file_is_counted_only_if_it_lost_frames(tmp_path, length, numbering):
    data, pixels = intact("h264", "matroska")
    pixels = pixels if numbering == "scan" else None
    assert check(zeroed(data, 81, 0.5, length), pixels, tmp_path, np.random.default_rng(0)) == numbering
