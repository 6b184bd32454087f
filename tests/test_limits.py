import psutil
import pytest

from oddfleet.system import limits
from oddfleet.system.limits import core_count, host_memory

V2 = {"memory.max": "5000", "memory.current": "4000", "memory.stat": "anon 1\ninactive_file 500\n"}
V1 = {"memory.limit_in_bytes": "5000", "memory.usage_in_bytes": "4000", "memory.stat": "total_inactive_file 500\n"}
STEP = "/slurm/job_7/step_0"


@pytest.fixture
def process(tmp_path):
    """Makes what /proc/self shows of a process in the group `own`, of which the part under `root` is mounted."""

    def make(groups, own=STEP, root="/", controller=None):
        kind = f"cgroup cgroup rw,{controller}" if controller else "cgroup2 cgroup2 rw"
        (tmp_path / "cgroup").write_text(f"9:name=systemd:/elsewhere\n4:{controller or ''}:{own}\n")
        mounts = ["1 0 8:1 / / rw - ext4 /dev/sda rw", f"40 36 0:36 {root} {tmp_path}/fs rw shared:9 - {kind}"]
        (tmp_path / "mountinfo").write_text("\n".join(mounts))
        for group, files in groups.items():
            (tmp_path / "fs" / group).mkdir(parents=True, exist_ok=True)
            for name, text in files.items():
                (tmp_path / "fs" / group / name).write_text(text)
        return tmp_path

    return make


@pytest.mark.parametrize(("files", "controller"), [(V2, None), (V1, "memory")])
@pytest.mark.parametrize(
    ("limited", "place"),
    [
        ("", {"own": "/"}),
        ("", {"root": STEP}),
        ("slurm/job_7", {}),
        ("slurm/job_7/step_0", {}),
        ("", {"own": "/x", "root": "/y"}),
    ],
)
def test_a_limit_counts_at_any_depth_and_its_file_cache_is_free(process, files, controller, limited, place):
    assert host_memory(process({limited: files}, controller=controller, **place)) == (5000, 1500)


def test_the_tightest_limit_and_the_least_room_count(process):
    groups = {"slurm": V2, "slurm/job_7": {"memory.max": "max", "memory.high": "3000", "memory.current": "1000"}}
    assert host_memory(process(groups)) == (3000, 1500)


def test_without_a_limit_of_its_own_the_host_counts(process, tmp_path):
    groups = {"slurm/job_7": V2 | {"memory.max": "max"}, "slurm/job_8": V2}
    assert host_memory(process(groups)).total_bytes == psutil.virtual_memory().total
    assert host_memory(tmp_path / "no such system").total_bytes == psutil.virtual_memory().total


@pytest.mark.parametrize(
    ("files", "controller", "cores"),
    [
        ({"cpu.max": "250000 100000\n"}, None, 2),
        ({"cpu.max": "50000 100000"}, None, 1),
        ({"cpu.max": "max 100000"}, None, 64),
        ({"cpu.cfs_quota_us": "300000\n", "cpu.cfs_period_us": "100000\n"}, "cpu,cpuacct", 3),
        ({"cpu.cfs_quota_us": "-1", "cpu.cfs_period_us": "100000"}, "cpu,cpuacct", 64),
    ],
)
def test_a_quota_limits_the_cores(process, monkeypatch, files, controller, cores):
    monkeypatch.setattr(limits, "usable_cores", lambda: list(range(64)))
    assert core_count(process({"slurm": files}, controller=controller)) == cores
