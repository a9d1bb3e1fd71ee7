"""Remote shards are listed side by side and only once, and a manifest may itself be a URL."""

import io
import threading

import pandas as pd
import pytest
from listing import dataset_of, served, tar_bytes
from torch.distributed import HashStore

from sureframe.manifests.manifest import Manifest
from sureframe.manifests.readers.shard_listings import ShardListings
from sureframe.manifests.rows import ManifestOptions

from servers import Server


@pytest.fixture
def server():
    with Server() as running:
        yield running


def shard(numbers, padding=0):
    members = []
    for number in numbers:
        members.append((f"{number}.mp4", b"video %d" % number + bytes(padding)))
        members.append((f"{number}.cls", b"%d" % number))
        members.append((f"{number}.txt", b"text %d" % number))
    return tar_bytes(members)


def four_shards(server):
    for number in range(4):
        url = server.add(f"s-{number}.tar", shard(range(3 * number, 3 * number + 3)))
    return url.replace("s-3", "s-{0..3}")


def test_shards_are_listed_side_by_side_and_keep_their_order(server):
    all_asked = threading.Barrier(4, timeout=20)

    def wait_for_the_others(method, number):
        if method == "HEAD":
            all_asked.wait()

    server.fault = wait_for_the_others
    assert dataset_of(four_shards(server), retries=0).labels.tolist() == list(range(12))


def test_a_listing_is_kept_until_its_shard_changes_and_serves_other_columns(server, tmp_path):
    shards = four_shards(server)
    dataset_of(shards, index_cache=tmp_path)
    server.requests = 0
    again = dataset_of(shards, index_cache=tmp_path, columns=["txt"])
    assert server.requests == 4
    assert served(again) == [(b"video %d" % number, number, f"text {number}") for number in range(12)]

    server.add("s-0.tar", shard([7, 8, 9]))
    assert dataset_of(shards, index_cache=tmp_path).labels.tolist()[:4] == [7, 8, 9, 3]
    for entry in tmp_path.glob("*/*.index"):
        entry.write_bytes(entry.read_bytes()[:-9])
    assert dataset_of(shards, index_cache=tmp_path).labels.tolist()[:4] == [7, 8, 9, 3]


@pytest.mark.parametrize(("padding", "most_requests", "most_share"), [(20_000, 5, 1), (600_000, 23, 0.1)])
def test_small_videos_are_read_through_and_large_ones_skipped(server, padding, most_requests, most_share):
    data = shard(range(20), padding)
    assert len(dataset_of(server.add("s.tar", data), index_cache=False)) == 20
    assert server.requests <= most_requests
    assert server.sent <= most_share * len(data)


def test_ranks_with_no_folder_in_common_list_each_shard_once(server):
    shards = four_shards(server)
    store = HashStore()
    gets = []
    server.fault = lambda method, number: gets.append(number) if method == "GET" else None
    labels = []

    def rank():
        manifest = Manifest(shards, ManifestOptions(), listings=ShardListings(None, lambda: store))
        labels.append([int(row.label) for row in manifest])

    ranks = [threading.Thread(target=rank) for _ in range(3)]
    for one in ranks:
        one.start()
    for one in ranks:
        one.join()
    assert labels == [list(range(12))] * 3
    assert len(gets) == 4


@pytest.mark.parametrize("name", ["m.csv", "m.jsonl", "m.parquet"])
def test_a_manifest_at_a_signed_url_that_redirects(server, name):
    table = pd.DataFrame({"path": ["v/a.mp4", "v/b.mp4", ""], "label": ["cat", "dog", "dog"]})
    file = io.BytesIO()
    writers = {
        "m.csv": lambda: table.to_csv(file, index=False),
        "m.jsonl": lambda: table.to_json(file, orient="records", lines=True),
        "m.parquet": lambda: table.to_parquet(file),
    }
    writers[name]()
    stored = server.add("blob", file.getvalue())
    server.add("data/v/a.mp4", b"a")
    server.add("data/v/b.mp4", b"b")
    server.fault = lambda method, number: (302, {"Location": stored}) if name in server.targets[-1] else None

    dataset = dataset_of(stored.replace("blob", f"data/{name}?signature=se/cret"))
    assert served(dataset) == [(b"a", 0), (b"b", 1), "missing"]
    assert "cret" not in dataset._packed_rows.failure(2).key
    assert dataset.column("label")[:2] == ["cat", "dog"]


def test_a_url_that_is_no_manifest_is_refused_by_its_cause(server):
    url = server.add("m.csv", b"")
    with pytest.raises(ValueError, match="HTTP 404"):
        dataset_of(url.replace("m.csv", "other.csv"))
    table = pd.DataFrame({"video": [b"bytes"]}).to_parquet()
    with pytest.raises(ValueError, match="holds the videos themselves"):
        dataset_of(server.add("m.parquet", table))
    page = b"<html>Please log in</html>"
    server.fault = lambda method, number: (
        200,
        {"Content-Type": "text/html", "Content-Length": len(page)},
        [page],
    )
    with pytest.raises(ValueError, match="login page"):
        dataset_of(url)
