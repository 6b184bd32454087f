import psutil
import pytest

from oddfleet.probe.memory import host_memory

CGROUPS = [
    {"memory.max": "5000", "memory.current": "4000", "memory.stat": "anon 1\ninactive_file 500\n"},
    {
        "memory/memory.limit_in_bytes": "5000",
        "memory/memory.usage_in_bytes": "4000",
        "memory/memory.stat": "total_inactive_file 500\n",
    },
]


def cgroup(folder, files):
    (folder / "memory").mkdir()
    for name, text in files.items():
        (folder / name).write_text(text)
    return folder


@pytest.mark.parametrize("files", CGROUPS)
def test_a_containers_limit_counts_and_its_file_cache_is_free(tmp_path, files):
    assert host_memory(cgroup(tmp_path, files)) == (5000, 1500)


def test_without_a_limit_the_host_counts(tmp_path):
    memory = host_memory(cgroup(tmp_path, CGROUPS[0] | {"memory.max": "max"}))
    assert memory.total_bytes == psutil.virtual_memory().total
