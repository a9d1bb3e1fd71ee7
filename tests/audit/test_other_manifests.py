"""The clean copy of a manifest leads to the same videos, wherever the manifest was and wherever the copy goes."""

import pandas
import pytest
from commands import command
from listing import dataset_of, served, tar_bytes
from PIL import Image

import numbered
from servers import Server
from truth import write


def cleaned(manifest, folder, name):
    (folder / "elsewhere").mkdir()
    command("scan", manifest, "--quarantine", folder / "quarantine")
    command("report", folder / "quarantine", "--clean-manifest", folder / "elsewhere" / name)
    return dataset_of(folder / "elsewhere" / name)


@pytest.fixture(scope="module")
def video():
    return numbered.encode(frames=4, size=(48, 64))


@pytest.mark.parametrize("name", ["m.csv", "m.parquet"])
def test_a_manifest_at_a_url(tmp_path, video, name):
    table = pandas.DataFrame({"path": ["a.mp4", "b.mp4"], "label": [3, 4]})
    content = {"m.csv": table.to_csv(index=False).encode(), "m.parquet": table.to_parquet()}
    with Server() as server:
        server.add("a.mp4", b"<html>")
        server.add("b.mp4", video)
        assert served(cleaned(server.add(name, content[name]), tmp_path, name)) == [(video, 4)]


def test_a_saved_manifest(tmp_path, video):
    members = [("a.mp4", b"<html>"), ("a.cls", b"3"), ("b.mp4", video), ("b.cls", b"4")]
    dataset_of(write(tmp_path / "s.tar", tar_bytes(members))).save(tmp_path / "m.parquet")
    assert served(cleaned(tmp_path / "m.parquet", tmp_path, "m.parquet")) == [(video, 4)]


def test_a_rawframe_list(tmp_path):
    (tmp_path / "clip").mkdir()
    for number in range(3):
        Image.fromarray(numbered.draw(number, 0, (48, 64))).save(tmp_path / "clip" / f"img_{number + 1}.png")
    dataset = cleaned(write(tmp_path / "list.txt", b"lost 3 1\nclip 3 2\n"), tmp_path, "list.csv")
    assert [(item["ok"], item["label"]) for item in dataset] == [(True, 2)]
