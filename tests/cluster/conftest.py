"""These tests need what tools/test-cluster builds, so only that script collects them."""

import os
from contextlib import closing

import pytest
from cluster.machine import Machine

collect_ignore_glob = [] if "STOKER_CLUSTER" in os.environ else ["test_*.py"]


@pytest.fixture(scope="module")
def machine(request):
    """Each module has a fresh one."""
    with closing(Machine(request.path.stem)) as machine:
        machine.boot()
        yield machine
