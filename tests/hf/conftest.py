"""Tiny models with random weights, made once."""

import functools

import pytest

from tests import checkpoints


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(kind, **settings)` is a model and its token map, for `checkpoints.catalog()`."""

    @functools.cache
    def load(kind, **settings):
        folder = checkpoints.write(tmp_path_factory.mktemp(kind), kind, **settings)
        return checkpoints.on_gpu_if_any(checkpoints.load_torch(folder)), checkpoints.token_map(folder)

    return load


@pytest.fixture(autouse=True, scope="package")
def one_thread():
    """On tiny models, PyTorch's threads only wait for each other."""
    torch = pytest.importorskip("torch")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
