"""Still pictures and folders of frames are rows like any other."""

import io

import pytest
from listing import tar_bytes
from PIL import Image

import sureframe

import numbered
from truth import shown, write

SIZE = (48, 64)


def picture(number, clip, format="png"):
    file = io.BytesIO()
    Image.fromarray(numbered.draw(number, clip, SIZE)).save(file, format)
    return file.getvalue()


def rows_of(source, sampler, **options):
    """Each row's label, and the number and clip of each frame that isn't masked."""
    with sureframe.VideoDataset(source, sampler, size=SIZE, isolate=False, **options) as dataset:
        (batch,) = sureframe.VideoLoader(dataset, len(dataset), max_failures=1.0)
    rows = zip(batch.labels.tolist(), batch.frames, batch.mask, strict=True)
    return [(label, shown(frames[mask])) for label, frames, mask in rows]


@pytest.mark.parametrize("form", ["folder", "manifest", "shard", "saved"])
def test_stills_lie_among_videos(tmp_path, form):
    video = numbered.encode(frames=2, size=SIZE, picture=lambda number: numbered.draw(number, 1, SIZE))
    files = {
        "0/a.mp4": video,
        "0/b.png": picture(5, 2),
        "1/c.jpg": picture(6, 3, "jpeg"),
        "1/d.png": b"<html>",
    }
    source = tmp_path
    for name, data in files.items():
        write(tmp_path / name, data)
    if form == "manifest":
        source = write(tmp_path / "m.txt", "".join(f"{name} {name[0]}\n" for name in files).encode())
    elif form != "folder":
        members = []
        for name, data in files.items():
            members += [(name, data), (f"{name[:3]}.cls", name[:1].encode())]
        source = write(tmp_path / "s.tar", tar_bytes(members))
    if form == "saved":
        sureframe.VideoDataset(source, 1, images=True).save(tmp_path / "m.parquet")
        source = tmp_path / "m.parquet"
    expected = [(0, [(0, 1), (1, 1)]), (0, [(5, 2)]), (1, [(6, 3)]), (-100, [])]
    assert rows_of(source, 2, images=True) == expected


@pytest.mark.parametrize("source", ["photos", "photos/a.jpg"])
def test_pictures_that_were_not_asked_for_name_the_option(tmp_path, source):
    write(tmp_path / "photos/a.jpg", picture(6, 3, "jpeg"))
    with pytest.raises(ValueError, match="only with images=True"):
        sureframe.VideoDataset(tmp_path / source, 1)


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    """Two folders of 12 frames, as mmaction2 extracts them. The second has lost its last but one."""
    root = tmp_path_factory.mktemp("frames")
    for clip, folder in enumerate(("run/v_a", "sit down/v_b")):
        for number in range(12):
            write(root / folder / f"img_{number + 1:05}.png", picture(number, clip))
        write(root / folder / "flow_x_00001.png", picture(99, 99))
    (root / folder / "img_00011.png").unlink()
    return root


@pytest.mark.parametrize(
    "text",
    [
        "run/v_a 12 3\nsit down/v_b 12 5\nlost/v_c 12 3\n",
        "\ufeffTraining list\r\n\r\nrun\\v_a\t12\t3\r\n# old/v 1 1\r\nsit down/v_b  12 5 \r\nlost/v_c 0 3",
        "path,label\nrun/v_a,3\nsit down/v_b/,5\nlost/v_c,3\n",
        "path,label\nframes://30::run/v_a,3\nframes://25::sit down/v_b/img_*.png,5\nframes://30::lost,3\n",
    ],
)
def test_a_folder_of_frames_is_a_row(frames, tmp_path, text):
    rows = rows_of(write(tmp_path / "list.txt", text.encode()), [0, 10, 11], root=frames)
    assert rows == [(3, [(0, 0), (10, 0), (11, 0)]), (5, [(0, 1), (11, 1)]), (-100, [])]


def test_a_rawframe_lists_numbers_narrow_its_folder(frames, tmp_path):
    path = write(tmp_path / "list.txt", b"run/v_a 7 3 1\n")
    with pytest.raises(ValueError, match="format='rawframes_offset'"):
        sureframe.VideoDataset(path, 1, root=frames)
    assert rows_of(path, [0, -1], root=frames, format="rawframes_offset") == [(1, [(7, 0), (9, 0)])]
    write(path, b"run/v_a 13 1\n")
    assert rows_of(path, [-2, -1], root=frames) == [(1, [(11, 0)])]
    write(path, b"run/v_a 7 1\n")
    sureframe.VideoDataset(path, 1, root=frames).save(tmp_path / "saved.parquet")
    for source, root in ((path, frames), (tmp_path / "saved.parquet", None)):
        assert rows_of(source, [0, -1], root=root) == [(1, [(0, 0), (6, 0)])]
    assert rows_of([(sureframe.FrameFolder("run/v_a"), 1)], [-1], root=frames) == [(1, [(11, 0)])]


def test_a_number_that_ends_a_files_name_is_no_count_of_frames(tmp_path):
    write(tmp_path / "take 12", numbered.encode(frames=1, size=SIZE))
    assert rows_of(write(tmp_path / "list.txt", b"take 12 3\n"), 1) == [(3, [(0, 0)])]
