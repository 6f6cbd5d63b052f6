import pytest

from tests.server import running


@pytest.fixture(scope="session")
def decoded(tmp_path_factory):
    """Requests of every kind, and what `decode` answers under `running.make_index()`."""
    folder = tmp_path_factory.mktemp("decoded")
    running.make_index().save(folder / "index")
    requests = running.mixed_requests(48)
    return requests, running.decode(folder / "index", requests, folder)
