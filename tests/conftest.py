"""What every test shares: a cache folder of the run's own, what counts as slow, and skipping without a GPU."""

import collections
import gc
import itertools
import os
import shutil
import tempfile
from pathlib import Path

import pytest

CONFORMANCE = Path(__file__).parent / "conformance"


def pytest_configure(config):
    gc.set_threshold(50_000)  # at the default, collections take an eighth of the time of a long simulation
    # Or a dead CUDA graph of an earlier test may be collected during a capture, which its destructor would end.
    os.environ.setdefault("TORCH_CUDAGRAPH_GC", "1")
    # Workers and subprocesses inherit the variable, so they share the folder.
    if "TIRX_CACHE_DIR" not in os.environ:
        os.environ["TIRX_CACHE_DIR"] = folder = tempfile.mkdtemp(prefix="tirx-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(items):
    cases = collections.defaultdict(itertools.count)
    for item in items:
        swept = item.get_closest_marker("sweep") and not item.get_closest_marker("gpu")
        if swept and next(cases[item.function]) % 3:
            item.add_marker(pytest.mark.exhaustive)
        if item.path.is_relative_to(CONFORMANCE) or item.get_closest_marker("exhaustive"):
            item.add_marker(pytest.mark.slow)
    needy = [item for item in items if item.get_closest_marker("gpu")]
    if not needy:
        return
    from tirx.backend_cuda import driver

    if driver.device_count() == 0:
        for item in needy:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
