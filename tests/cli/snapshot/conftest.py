import shutil

import pytest
from support.archives import FIXTURE, Store


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path / "here")
    shutil.copytree(FIXTURE, store.folder)
    for path in (store.state, *store.state.rglob("*")):
        path.chmod(0o700 if path.is_dir() else 0o600)
    return store


@pytest.fixture
def empty(tmp_path):
    return Store(tmp_path / "there")
