"""VideoDataset by itself and in a plain DataLoader."""

import pickle
import random

import pytest
import torch
from torch.utils.data import DataLoader
from torchvision.transforms import v2

import sureframe

import numbered
from truth import GOOD, class_folders, python, run, shown, write

WHOLE = {"size": (48, 64), "backends": "pyav"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return class_folders(tmp_path_factory.mktemp("data"), 5, bad={2})


@pytest.mark.parametrize("context", [None, "fork", "spawn"])
def test_a_plain_dataloader_collates_good_and_bad_rows(folder, context):
    with sureframe.VideoDataset(folder, [0, 19], **WHOLE) as dataset:
        dataset[0]
        batches = list(
            DataLoader(dataset, 3, num_workers=2 if context else 0, multiprocessing_context=context)
        )
    joined = {key: torch.cat([batch[key] for batch in batches]) for key in batches[0] if key != "source"}
    assert set(batches[0]) == {"frames", "label", "ok", "mask", "indices", "timestamps", "id", "source"}
    assert (joined["label"].tolist(), joined["id"].tolist()) == ([0, 0, 0, 1, 1, 1], list(range(6)))
    assert [shown(frames) for frames in joined["frames"][joined["ok"]]] == [
        [(0, n), (19, n)] for n in (0, 1, 3, 4, 5)
    ]
    assert not joined["frames"][2].any()
    assert batches[0]["source"][2] == str(folder / "cat" / "002.mp4")


def test_sequences_of_sources_or_pairs():
    data = (GOOD / "h264.mp4").read_bytes()
    with sureframe.VideoDataset([(GOOD / "vp9.webm", "b"), (data, "a")], 1, **WHOLE) as dataset:
        assert [(item["ok"], item["label"]) for item in dataset] == [(True, 1), (True, 0)]
    with sureframe.VideoDataset(["vp9.webm"], 1, root=GOOD, **WHOLE) as dataset:
        assert (dataset[-1]["ok"], dataset[0]["label"]) == (True, -1)


def test_a_transform_is_the_same_across_frames_and_fixed_by_seed_epoch_and_row():
    still = numbered.encode(frames=4, picture=lambda _: numbered.draw(1234), options={"qp": "0"})
    transform = v2.Compose([v2.RandomCrop(40), v2.RandomHorizontalFlip()])

    def crops(seed, epoch):
        with sureframe.VideoDataset([still] * 3, 4, size=72, transform=transform, seed=seed) as dataset:
            dataset.set_epoch(epoch)
            return torch.stack([item["frames"] for item in dataset])

    states = torch.get_rng_state(), random.getstate()
    first = crops(0, 0)
    assert (first == first[:, :1]).all()
    assert [first.equal(other) for other in (crops(0, 0), crops(1, 0), crops(0, 1))] == [True, False, False]
    assert not first[0].equal(first[1])
    assert (torch.get_rng_state().equal(states[0]), random.getstate()) == (True, states[1])


def test_set_epoch_reaches_persistent_workers(folder):
    with sureframe.VideoDataset(folder, sureframe.Window(2), **WHOLE) as dataset:
        loader = DataLoader(
            dataset, 6, num_workers=1, persistent_workers=True, multiprocessing_context="fork"
        )
        starts = []
        for epoch in (0, 1, 0):
            dataset.set_epoch(epoch)
            starts.append(next(iter(loader))["indices"].tolist())
    assert starts[0] == starts[2] != starts[1]


@pytest.mark.parametrize(
    ("sampler", "options", "says"),
    [
        (4, {"size": 32}, "crop="),
        (4, {"transform": v2.RandomHorizontalFlip()}, "crop="),
        (sureframe.AtFps(1), WHOLE, "max_frames="),
    ],
)
def test_masking_without_a_fixed_shape_is_refused_at_construction(folder, sampler, options, says):
    with pytest.raises(ValueError, match=f"fixed output shape.*{says}"):
        sureframe.VideoDataset(folder, sampler, **options)
    with sureframe.VideoDataset(folder, sampler, on_error="raise", **options) as dataset:
        assert dataset[0]["ok"]
        with pytest.raises(sureframe.VideoError):
            dataset[2]
        with pytest.raises(ValueError, match="fixed output shape"):
            sureframe.VideoLoader(dataset, on_error="mask")


def test_rows_are_not_copied_to_spawned_workers(tmp_path):
    lines = "".join(f"clips/{row:040}.mp4 {row}\n" for row in range(200_000))
    manifest = write(tmp_path / "big.txt", lines.encode())
    code = """
        import io, multiprocessing.context, multiprocessing.reduction, types
        from sureframe.datasets.packed_rows import PackedRows
        from sureframe.manifests.manifest import Manifest, ManifestOptions
        rows = PackedRows(Manifest(sys.argv[1], ManifestOptions()), None)
        child = multiprocessing.get_context("spawn").Process(target=eval, args=("print(r.source(199999))", {"r": rows}))
        child.start()
        child.join()
        multiprocessing.context.set_spawning_popen(types.SimpleNamespace(DupFd=int, duplicate_for_child=int))
        print(len(multiprocessing.reduction.ForkingPickler.dumps(rows)))
    """
    last, sent = run(python(code, manifest)).stdout.split()
    assert (last, int(sent) < 2000) == (f"{tmp_path}/clips/{199_999:040}.mp4", True)
    assert pickle.loads(pickle.dumps(sureframe.VideoDataset(manifest, 1, crop=8))).labels[-1] == 199_999
