"""Run by each rank in test_distributed.py. It writes what the rank saw as JSON."""

import json
import sys
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed
from torch.utils.data import DistributedSampler, Subset, WeightedRandomSampler

import sureframe
from sureframe.datasets import ranks

folder = Path(sys.argv[1])
good = sorted(map(str, folder.rglob("*.mp4")))
distributed.init_process_group("gloo", timeout=timedelta(hours=3))
rank = distributed.get_rank()
torch.manual_seed(rank)


def epoch(sources, frames=1, batch_size=2, dataset_seed=0, subset=None, **options):
    seen = {"ids": [], "ok": [], "error": None}
    with sureframe.VideoDataset(sources, frames, seed=dataset_seed, size=(8, 8), isolate=False) as dataset:
        loader = sureframe.VideoLoader(Subset(dataset, subset) if subset else dataset, batch_size, **options)
        try:
            for batch in loader:
                seen["ids"].append(batch.ids.tolist())
                seen["ok"].append(batch.ok.tolist())
        except Exception as error:
            seen["error"] = type(error).__name__
            seen["message"] = str(error)
    return seen | {"length": len(loader), "summary": loader.summary}


odd_rows_bad = [b"" if row % 2 else good[0] for row in range(101)]
results = {
    "masked": epoch(odd_rows_bad[:9], max_failures=1.0),
    "replaced": epoch([*good, b"", b""], shuffle=True, max_failures=1.0),
    "dropped": epoch(good, shuffle=True, drop_last=True),
    "over_budget": epoch(odd_rows_bad, max_failures=0.2),
    "within_budget": epoch(odd_rows_bad, max_failures=0.6),
    "raised": epoch([*good[:5], b""], on_error="raise"),
    "mistake": epoch([*good[:5], sys.argv[2]], lambda info: [19], on_error="replace"),
    "rows": epoch(good[: 6 + rank]),
    "seed": epoch(good, shuffle=True, seed=rank),
    "batch_size": epoch(good, batch_size=2 + rank),
    "weighted": epoch(good, sampler=WeightedRandomSampler([1] * 7, 9)),
    "sharded": epoch(good, sampler=DistributedSampler(good, shuffle=False)),
    "batches": epoch(good, batch_size=1, batch_sampler=[[0, 1, 2], [3], [4, 5]]),
    "unseeded": epoch(good, dataset_seed=None, shuffle=True),
    "sharded_unseen": epoch(good, sampler=range(rank, 7, 2)),
    "row_order": epoch(good[:: 1 - 2 * rank]),
    "labels": epoch([(path, (row + rank) % 2) for row, path in enumerate(good)]),
    "subsets": epoch(good, subset=[0, 1, 2 + rank]),
    "nine_rows": epoch([*good, *good[:2]], batch_size=4, shuffle=True),
    "buckets": epoch(good, batch_size=1, batch_sampler=[[4, 5], [3], [0, 1, 2]]),
    "bad_sampler": epoch(good, sampler=[99]),
}
alone = [distributed.new_group([one]) for one in range(2)][rank]
results["masked"]["alone"] = epoch(good, process_group=alone)["ids"]
results["masked"]["hours"] = ranks._cpu_group()._get_backend(
    torch.device("cpu")
).options._timeout / timedelta(hours=1)
(folder / f"{distributed.get_rank()}.json").write_text(json.dumps(results))
distributed.destroy_process_group()
