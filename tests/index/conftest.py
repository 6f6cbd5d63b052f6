import os

import pytest


@pytest.fixture(autouse=True, scope="package")
def no_waiting_for_the_disk():
    """Syncing is most of the time of a tiny build, and only a power cut could show its effect."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: None)
        yield


@pytest.fixture
def nothing_kept(monkeypatch):
    """The files of a replaced index are removed at once."""
    monkeypatch.setenv("STATIC_DIST_KEEP_REPLACED_SECONDS", "0")
