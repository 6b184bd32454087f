import gc
import itertools

import pytest
import torch
from hypothesis import HealthCheck, settings

torch.set_num_threads(1)  # Idle threads spin, and the other worker needs the cores.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests often share one set of ranks, so they go to one worker."""
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.nodeid.partition("::")[0]))


def pytest_make_parametrize_id(val):
    """Bytes may differ between workers, and ids must not."""
    return "bytes" if isinstance(val, bytes) else None


def pytest_collection_finish():
    gc.freeze()  # What is imported by now would make every collection slow.


@pytest.fixture(scope="session", autouse=True)
def cache_folders(tmp_path_factory):
    """The first serves fixtures that outlive a test."""
    root = tmp_path_factory.mktemp("caches")
    folders = (root / str(number) for number in itertools.count())
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ODDFLEET_CACHE", str(next(folders)))
        yield folders


@pytest.fixture(autouse=True)
def cache(cache_folders, monkeypatch):
    """No test sees what the user or another test has cached."""
    (folder := next(cache_folders)).mkdir()
    monkeypatch.setenv("ODDFLEET_CACHE", str(folder))
    return folder
