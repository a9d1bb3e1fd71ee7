"""The number of workers follows the launcher, the affinity and the cgroup."""

import math
import os

import pytest

from sureframe.runtime import cgroups, cpus

from truth import python, run, write

GIB = 1 << 30
SLURM = {"SLURM_STEP_TASKS_PER_NODE": "8(x2)"}


@pytest.fixture
def machine(monkeypatch):
    """Sets up a host of 128 CPUs. The launcher may run on ``launcher`` of them, and this rank on ``allowed``."""

    def set_up(environment, allowed=128, launcher=128, limits=(), gpus=0):
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(launcher if pid else allowed))
        for name in list(os.environ):
            monkeypatch.delenv(name)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(cpus, "_machine", lambda: 128)
        monkeypatch.setattr(cpus, "_agreed", None)
        monkeypatch.setattr(cpus, "visible_gpus", lambda: gpus)
        monkeypatch.setattr(cgroups, "limits", lambda: (cgroups.Limits(*limits), cgroups.Limits()))

    return set_up


@pytest.mark.parametrize(
    ("environment", "facts", "share"),
    [
        ({}, {}, 128),
        ({}, {"limits": (2.5,)}, 3),
        ({}, {"limits": (math.inf, 4 * GIB)}, 8),
        ({"LOCAL_WORLD_SIZE": "8"}, {}, 16),
        ({"LOCAL_WORLD_SIZE": "8"}, {"limits": (32,)}, 4),
        ({"LOCAL_WORLD_SIZE": "8"}, {"allowed": 16}, 16),  # torchrun --numa-binding
        ({"LOCAL_WORLD_SIZE": "8"}, {"allowed": 64}, 16),
        ({"LOCAL_WORLD_SIZE": "8"}, {"allowed": 8, "launcher": 8}, 1),  # taskset torchrun
        (SLURM, {"allowed": 8}, 8),
        ({**SLURM, "SLURM_CPUS_ON_NODE": "16"}, {"allowed": 16}, 2),
        ({"WORLD_SIZE": "8", "LOCAL_RANK": "3", "MASTER_ADDR": "127.0.0.1"}, {}, 16),  # Lightning
        ({"WORLD_SIZE": "32", "MASTER_ADDR": "first"}, {"gpus": 8}, 16),
        ({"WORLD_SIZE": "16", "SLURM_STEP_TASKS_PER_NODE": "1(x2)", "SLURM_JOB_NUM_NODES": "2"}, {}, 16),
    ],
)
def test_a_ranks_share(machine, environment, facts, share):
    machine(environment, **facts)
    assert cpus.fair_share() == share


def test_ranks_that_have_told_their_places_divide_each_cpu(machine):
    machine({}, allowed=16)
    own = cpus.own_place()
    cpus.share_among([own, own, own._replace(cpus=frozenset(range(16, 32))), own._replace(host="other")])
    assert cpus.fair_share() == 8


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a/b", {"a/cpu.max": "400000 100000", "a/b/cpu.max": "max 100000", "a/b/memory.max": f"{GIB}"}),
        ("0::/elsewhere", {"cpu.max": "400000 100000", "memory.max": "max", "memory.high": f"{GIB}"}),
        (
            "3:cpu,cpuacct:/a/b\n4:memory:/a",
            {
                "cpu/a/cpu.cfs_quota_us": "400000",
                "cpu/a/cpu.cfs_period_us": "100000",
                "cpu/a/b/cpu.cfs_quota_us": "-1",
                "cpu/a/b/cpu.cfs_period_us": "100000",
                "memory/a/memory.limit_in_bytes": f"{GIB}",
            },
        ),
    ],
)
def test_the_tightest_limit_of_nested_cgroups_holds(tmp_path, membership, files):
    for name, text in files.items():
        write(tmp_path / name, text.encode())
    assert cgroups.limits(tmp_path, write(tmp_path / "own", membership.encode()))[0] == (4, GIB)


def test_workers_are_not_bound_to_the_one_cpu_that_openmp_gives_the_main_thread():
    code = """
        import os, torch, sureframe
        from processes import workers
        from truth import GOOD
        with sureframe.Decoder() as decoder:
            decoder.probe(GOOD / "h264.mp4")
            print(len(os.sched_getaffinity(0)), len(workers().pop().cpu_affinity()))
    """
    found = run(python(code), env={**os.environ, "OMP_PROC_BIND": "true", "OMP_PLACES": "threads"})
    assert found.stdout.split() == ["1", str(len(os.sched_getaffinity(0)))]
