"""Runs several examples in one launch of torchrun, which is slow to start.

several_examples.py JSON, which is a list of [example, argument...].
"""

import json
import runpy
import sys
from unittest import mock

from torch import distributed

if __name__ == "__main__":
    distributed.init_process_group("gloo")
    with mock.patch.multiple(
        distributed, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT
    ):
        for example, *arguments in json.loads(sys.argv[1]):
            runpy.run_path(example)["main"](*arguments)
    distributed.destroy_process_group()
