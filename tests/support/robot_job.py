"""Run by each rank in test_dataset_videos.py. It writes what examples/robot.py gave the rank as JSON."""

import json
import runpy
import sys
from pathlib import Path

from torch import distributed

sys.path.append(str(Path(__file__).parents[2] / "fixtures"))
from truth import REPO, shown

folder = Path(sys.argv[1])
distributed.init_process_group("gloo")
steps = []
for batch in runpy.run_path(str(REPO / "examples" / "robot.py"))["batches"](folder):
    rows = []
    for row in range(len(batch)):
        seen = {"action": batch["action"][row].tolist(), "replaced": batch.replaced[row].item()}
        seen["frames"] = [shown(frames[row]) for frames in batch.frames.values()]
        seen["mask"] = [mask[row].tolist() for mask in batch.mask.values()]
        rows.append(seen)
    steps.append(rows)
(folder / f"rank{distributed.get_rank()}.json").write_text(json.dumps(steps))
distributed.destroy_process_group()
