import math

import pytest

from onemesh.topology.cgroups import cpu_quota, memory_limit

V2 = {
    "proc/self/cgroup": "0::/slurm/job_7/step_0\n",
    "sys/fs/cgroup/slurm/job_7/cpu.max": "250000 100000\n",
    "sys/fs/cgroup/slurm/job_7/memory.max": "4096\n",
    "sys/fs/cgroup/slurm/job_7/step_0/cpu.max": "max 100000\n",
    "sys/fs/cgroup/slurm/job_7/step_0/memory.max": "max\n",
}
V1_IN_A_CONTAINER = {
    "proc/self/cgroup": "5:memory:/docker/ab\n3:cpu,cpuacct:/docker/ab\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "250000\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "4096\n",
}


@pytest.mark.parametrize(
    ("files", "limits"), [(V2, (2.5, 4096)), (V1_IN_A_CONTAINER, (2.5, 4096)), ({}, (math.inf,) * 2)]
)
def test_the_least_limit_on_the_way_up_counts(tmp_path, files, limits):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (cpu_quota(tmp_path), memory_limit(tmp_path)) == limits
