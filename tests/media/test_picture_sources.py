"""Still pictures, and folders of frames."""

import functools
import io
import os
import pickle
import struct
import zipfile
import zlib

import fsspec
import numpy as np
import pytest
from commands import command
from PIL import Image, ImageOps

import sureframe
from sureframe import FrameFolder, Reason
from sureframe.storage.frame_folder import OpenFolder
from sureframe.storage.frame_numbers import numbered as numbered_names

import numbered
from servers import S3Server, Server
from truth import numbers

read = functools.partial(sureframe.sample, layout="THWC", isolate=False)
_ROWS, _COLUMNS = np.mgrid[:48, :80]
RAMPS = Image.fromarray(np.stack([3 * _COLUMNS, 5 * _ROWS, 2 * (_ROWS + _COLUMNS)], -1).astype(np.uint8))


def saved(picture, kind, orientation=None, **options):
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def difference_from_pillow(frame, data):
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB"))
    assert frame.shape == upright.shape
    return np.abs(frame.numpy() - upright.astype(int)).mean()


@functools.cache
def frame_file(number, kind="JPEG"):
    return saved(Image.fromarray(numbered.draw(number)), kind)


def folder_of(folder, frames, name="img_{}.jpg"):
    folder.mkdir()
    for number in frames:
        (folder / name.format(number + 1)).write_bytes(frame_file(number))
    return folder


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_a_still_is_upright_under_each_exif_tag(kind):
    with sureframe.Decoder(images=True, layout="THWC", isolate=False) as decoder:
        for orientation in range(1, 9):
            data = saved(RAMPS, kind, orientation)
            for _ in ("indexing", "indexed"):
                clip = decoder.sample(data, 1)
                assert difference_from_pillow(clip.frames[0], data) < 2
                assert clip.frames.shape[1:3] == (clip.info.height, clip.info.width)


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        ("JPEG", "L", {}),
        ("JPEG", "CMYK", {}),
        ("JPEG", "RGB", {"progressive": True, "dpi": (72, 300)}),
        ("MPO", "RGB", {"save_all": True, "append_images": [RAMPS.rotate(180)]}),
        ("PNG", "1", {}),
        ("PNG", "P", {}),
        ("WEBP", "RGB", {"lossless": True}),
        ("TIFF", "RGB", {"compression": "tiff_lzw"}),
        ("BMP", "RGB", {}),
        ("GIF", "P", {}),
        ("PPM", "RGB", {}),
        ("JPEG2000", "RGB", {}),
    ],
)
def test_a_still_is_one_frame_as_pillow_shows_it(kind, mode, options):
    data = saved(RAMPS.convert(mode), kind, **options)
    clip = read(data, 3, images=True, audio=8000)
    assert (clip.info.num_frames, clip.mask.sum(), clip.warnings) == (1, 1, ())
    assert difference_from_pillow(clip.frames[2], data) < 2
    assert not clip.audio.any()


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_pictures_that_follow_one_another_are_still_a_video(kind):
    stream = b"".join(frame_file(number, kind) for number in range(3))
    assert numbers(read(stream, 3, images=True).frames) == [0, 1, 2]


def test_a_photo_with_copies_of_its_own_size_is_still_one_picture():
    photo = saved(RAMPS, "JPEG", 6)
    original = saved(RAMPS.rotate(180), "JPEG")
    depths = saved(RAMPS.resize((20, 12)), "JPEG")
    for data in (photo + original + depths, photo + 3 * (b"DualShot" + original) + b"SEFT"):
        clip = read(data, 1, images=True)
        assert clip.info.num_frames == 1
        assert difference_from_pillow(clip.frames[0], photo) < 2
    assert read(3 * photo, 1).info.num_frames == 3


def test_flawed_metadata_neither_turns_a_picture_nor_blames_it():
    def exif(*entries):
        tags = b"".join(struct.pack("<HHII", *entry) for entry in entries)
        return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + tags + bytes(4)

    def chunk(kind, body):
        return len(body).to_bytes(4) + kind + body + zlib.crc32(kind + body).to_bytes(4)

    turned = (0x0112, 3, 1, 6)
    png = saved(RAMPS, "PNG")
    for data in [
        saved(RAMPS, "JPEG", exif=exif(turned, (0x8769, 4, 1, 99999))),
        saved(RAMPS, "JPEG", exif=exif((0x0112, 4, 1, 6))),
        saved(RAMPS, "WEBP", exif=b"Exif\0\0" + exif(turned)),  # Pillow removes one prefix.
        png[:33] + chunk(b"iCCP", b"name\0\0junk") + chunk(b"eXIf", exif(turned)) + png[33:],
    ]:
        frame = read(data, 1, images=True).frames[0]
        assert difference_from_pillow(frame, saved(RAMPS, "PNG", 6)) < 3


def test_a_still_that_would_come_out_wrong_is_refused():
    progressive = saved(RAMPS, "JPEG", progressive=True)
    baseline = frame_file(0)
    grid = saved(RAMPS, "AVIF").replace(b"av01Color", b"gridColor")
    for data, reason in [
        (progressive[: progressive.rfind(b"\xff\xc4")], Reason.TRUNCATED),
        (baseline[: len(baseline) // 2] + b"\xff\xd9", Reason.DAMAGED),
        (saved(RAMPS, "PNG")[:-30] + bytes(30), Reason.TRUNCATED),
        (saved(RAMPS, "TIFF", compression="jpeg"), Reason.UNSUPPORTED_CODEC),
        (saved(RAMPS.convert("F"), "TIFF"), Reason.UNSUPPORTED_CODEC),
        (baseline.replace(b"\xff\xc0\0\x11", b"\xff\xc9\0\x11"), Reason.UNSUPPORTED_CODEC),
        (grid, Reason.UNSUPPORTED_CODEC),
        (baseline.replace(b"\xff\xc0\0\x11\x08\0", b"\xff\xc0\0\x11\x08\xff\xff\xff\xff"), Reason.TOO_LARGE),
    ]:
        with pytest.raises(sureframe.VideoError) as caught:
            read(data, 1, images=True)
        assert caught.value.reason is reason


@pytest.mark.parametrize("kind", ["JPEG", "PPM"])
def test_neither_a_verdict_nor_an_index_from_the_other_setting_holds(tmp_path, kind):
    path = tmp_path / "picture"
    path.write_bytes(frame_file(7, kind))
    for _ in range(2):
        with pytest.raises(sureframe.VideoError, match="still image"):
            read(path, 1, quarantine=tmp_path / "ledger")
        assert numbers(read(path, 1, images=True, quarantine=tmp_path / "ledger").frames) == [7]


@pytest.mark.parametrize(
    ("names", "frames"),
    [
        ("9.png 10.PNG 11.jpg cover.jpg notes_1.txt ._9.png", [0, 1, 2]),
        ("img_1.jpg img_2.jpg img_5.jpg flow_x_1.jpg y_1.jpg", [0, 1, 4]),
        ("img_1.jpg img_2.jpg img_3.jpg img_2(1).jpg img_3-Copy.jpg cover_640x480.png", [0, 1, 2]),
        ("v2_0_8bit.png v2_5_8bit.png v2_15_8bit.png", [0, 1, 3]),
        ("t0.jpg t33.jpg t67.jpg t100.jpg", [0, 1, 2, 3]),
        ("102.975304.png 103.011214.png 103.043211.png", [0, 1, 2]),
        ("IMG_20200101_120058.jpg IMG_20200101_120059.jpg IMG_20200101_120100.jpg", [0, 1, 2]),
        ("2020-01-31_23-59-58.jpg 2020-01-31_23-59-59.jpg 2020-02-01_00-00-00.jpg", [0, 1, 2]),
        ("20200101_120000_1.jpg 20200101_120000_2.jpg 20200101_120000_4.jpg", [0, 1, 3]),
        ("a.0001.exr a.0002.exr a.0004.exr", [0, 1, 3]),
        ("v1.0001.png v1.0002.png v1.0004.png", [0, 1, 3]),
    ],
)
def test_names_give_the_frames_in_numeric_order(names, frames):
    names = names.split()
    assert numbered_names(sorted(names), "*") == dict(zip(frames, names, strict=False))


@pytest.mark.parametrize(
    "names",
    ["1.jpg 1.png", "rgb_1.png depth_1.png", "cam0_1.jpg cam0_2.jpg cam1_1.jpg", "1_I.jpg 2_P.jpg 3_P.jpg"],
)
def test_two_series_are_refused_by_name(names):
    with pytest.raises(sureframe.StorageError, match=f"{names.split()[0]}.*pattern"):
        numbered_names(names.split(), "*")


@pytest.mark.parametrize(
    ("present", "offset", "count", "expected"),
    [
        ([1, 2, 3, 4], 0, 4, [1, 2, 3, 4]),
        ([0, 1, 2, 3], 0, 4, [0, 1, 2, 3]),
        ([2, 3], 0, 4, [None, 2, 3, None]),
        ([0, 1, 2], 0, 4, [0, 1, 2, None]),
        ([1, 3, 5], 0, 5, [1, None, 3, None, 5]),
        ([2, 3, 4, 5], 2, 2, [3, 4]),
        ([2, 3, 4, 5], 3, 3, [4, 5, None]),
        ([11, 12, 13], 0, 4, [11, 12, 13, None]),
        ([0, 5, 10], 0, 4, [0, 5, 10, None]),
    ],
)
def test_a_stated_count_shows_pictures_that_are_missing_from_the_ends(
    tmp_path, present, offset, count, expected
):
    for number in present:
        (tmp_path / f"img_{number:05}.jpg").write_bytes(frame_file(number))
    clip = read(f"frames://30:{offset}:{count}::{tmp_path}", count)
    assert clip.mask.tolist() == [number is not None for number in expected]
    assert numbers(clip.frames[clip.mask]) == [number for number in expected if number is not None]
    assert clip.info.damaged_frames == expected.count(None)
    with pytest.raises(sureframe.StorageError, match="none of the 2 listed pictures"):
        read(f"frames://30:20:2::{tmp_path}", 1)


def test_a_folder_is_a_video_at_its_rate_through_every_door(tmp_path):
    folder = folder_of(tmp_path / "clip", range(24))
    (folder / "mask_1.png").write_bytes(frame_file(99, "PNG"))
    source = pickle.loads(pickle.dumps(FrameFolder(folder / "img_*", fps=12)))
    with sureframe.Decoder(layout="THWC", audio=8000) as decoder:
        clip = decoder.sample(source, sureframe.Timestamps([0.5, 1, 1.95]))
        assert numbers(clip.frames) == [6, 12, 23]
        assert (clip.info.duration, clip.warnings) == (2, ())
        assert decoder.probe(str(FrameFolder(folder / "img_*", 30000 / 1001))).fps == 30000 / 1001
        assert [numbers(one.frames) for one in decoder.windows(source, 12, step=12)] == [
            [*range(12)],
            [*range(12, 24)],
        ]
    dataset = sureframe.VideoDataset([source], [9, 10], layout="THWC")
    assert numbers(dataset[0]["frames"]) == [9, 10]


def test_the_commands_take_stills_and_folders(tmp_path):
    folder = folder_of(tmp_path / "clip", range(3))
    command(
        "sample",
        folder,
        f"frames://30::{folder}/img_*",
        "--images",
        "-n",
        3,
        "--layout",
        "THWC",
        "--out",
        tmp_path / "out",
    )
    written = {path.stem: numbers(np.load(path)["frames"]) for path in (tmp_path / "out").glob("*.npz")}
    assert written == {"clip": [0, 1, 2], "img_1": [0, 0, 0], "img_2": [1, 1, 1], "img_3": [2, 2, 2]}


def test_only_the_wanted_pictures_are_read_and_bad_ones_are_masked(tmp_path, monkeypatch):
    folder = folder_of(tmp_path / "clip", [number for number in range(40) if number != 10])
    (folder / "img_21.jpg").write_bytes(frame_file(20)[:900])
    (folder / "img_20.jpg").write_bytes(b"<html>Not found</html>")
    (folder / "img_31.jpg").write_bytes(b"")
    for number in (0, 39):
        (folder / f"img_{number + 1}.jpg").write_bytes(frame_file(number, "BMP"))
    opened = set()
    original = OpenFolder._read

    def noting(self, picture, at, count):
        opened.add(int(picture.name[4:-4]) - 1)
        return original(self, picture, at, count)

    monkeypatch.setattr(OpenFolder, "_read", noting)
    with sureframe.Decoder(isolate=False, index_cache=False) as decoder:
        decoder.sample(FrameFolder(folder), [15, 25])
        # The first picture describes the video, and the ledger knows a damaged source by its two ends.
        assert opened <= {0, 15, 25, 39}
        decoder.sample(FrameFolder(folder), [20])
        assert opened <= {0, 15, 18, 19, 20, 21, 25, 39}
    wanted = [5, 10, 20, 30, 35]
    for _ in ("finding the damage", "knowing it"):
        clip = read(FrameFolder(folder), wanted)
        assert clip.mask.tolist() == [True, False, False, False, True]
        assert numbers(clip.frames) == clip.indices.tolist() == [5, 9, 21, 29, 35]
    with pytest.raises(sureframe.VideoError, match="reject"):
        read(FrameFolder(folder), 2, on_damage="reject")


def test_many_broken_pictures_never_end_a_stream_of_windows(tmp_path):
    folder = folder_of(tmp_path / "clip", range(200))
    broken = range(0, 200, 15)
    for number in broken:
        (folder / f"img_{number + 1}.jpg").write_bytes(frame_file(number)[:900])
    with sureframe.Decoder(layout="THWC", isolate=False) as decoder:
        windows = [
            (numbers(one.frames), one.mask) for one in decoder.windows(FrameFolder(folder), 10, step=10)
        ]
    shown = [number for frames, mask in windows for number in np.array(frames)[mask]]
    assert shown == [number for number in range(200) if number not in broken]


def test_a_rewritten_picture_ends_what_was_stored_of_its_folder(tmp_path):
    folder = folder_of(tmp_path / "clip", [0])
    options = {"quarantine": tmp_path / "ledger", "frame_cache": tmp_path / "frames"}
    (folder / "img_1.jpg").write_bytes(frame_file(0)[:900])
    with pytest.raises(sureframe.VideoError, match="no picture in the folder decodes"):
        read(FrameFolder(folder), 1, **options)
    for number in (1, 2):
        (folder / "img_1.jpg").write_bytes(frame_file(number, "BMP"))
        os.utime(folder / "img_1.jpg", (number, number))
        assert numbers(read(FrameFolder(folder), 1, **options).frames) == [number]


@pytest.mark.parametrize("first", [1, 5, 6])
def test_each_picture_of_a_folder_follows_its_own_tag(tmp_path, first):
    square = RAMPS.resize((48, 48))
    files = [saved(square, "JPEG", orientation) for orientation in [first, *range(1, 9)]]
    for number, data in enumerate(files):
        (tmp_path / f"{number}.jpg").write_bytes(data)
    for frame, data in zip(read(FrameFolder(tmp_path), 9).frames, files, strict=True):
        assert difference_from_pillow(frame, data) < 3


@pytest.mark.parametrize("fit", ["crop", "stretch"])
@pytest.mark.parametrize("orientation", [1, 7])
def test_a_box_holds_for_pictures_of_other_shapes_too(tmp_path, fit, orientation):
    for number, size in enumerate([(80, 48), (48, 80), (120, 36), (160, 96)]):
        (tmp_path / f"{number}.jpg").write_bytes(saved(RAMPS.resize(size), "JPEG", orientation))
    whole = read(FrameFolder(tmp_path), 4, fit=fit).frames.float()
    views = sureframe.Views(sureframe.Window(4, seed=0), 12, independent=True)
    clip = read(FrameFolder(tmp_path), views, fit=fit, crop=sureframe.RandomCrop(20, flip=0.5))
    for frames, box, flipped in zip(clip.frames, clip.box, clip.flipped, strict=True):
        expected = whole[:, box.top : box.top + 20, box.left : box.left + 20]
        assert (frames - (expected.flip(2) if flipped else expected)).abs().mean((1, 2, 3)).max() < 3


def test_a_remote_folder_gives_only_the_wanted_pictures(tmp_path):
    files = {f"clip/{number}.jpg": frame_file(number) for number in range(12) if number != 7}
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)

    def check(url, **options):
        clip = sureframe.sample(FrameFolder(url), [2, 7, 11], layout="THWC", **options)
        assert (numbers(clip.frames), clip.mask.tolist()) == ([2, 6, 11], [True, False, True])

    check(f"zip://clip/*.jpg::{tmp_path}/a.zip")
    with Server() as server:
        for name, data in files.items():
            server.add(name, data)
        page = "".join(f'<a href="{name[5:]}">a</a>' for name in files)
        check(server.add("clip/", page.encode()))
    with S3Server() as s3:
        bucket = fsspec.filesystem("s3", skip_instance_cache=True, **s3.access)
        bucket.mkdir("frames")
        bucket.pipe({f"frames/{name}": data for name, data in files.items()})
        check("s3://frames/clip", storage_options=s3.access)
        s3.requests = 0
        bucket.pipe("frames/clip/7.jpg", frame_file(7))
        assert numbers(read(FrameFolder("s3://frames/clip"), [3, 7], storage_options=s3.access).frames) == [
            3,
            7,
        ]
        assert s3.requests == 5  # The upload, the listing, the first picture and those two.
