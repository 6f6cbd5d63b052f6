import pytest

from static_dist import models
from tests import checkpoints


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return checkpoints.write_with_numpy(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def checkpoint(folder):
    return models.load_checkpoint(folder)
