import os
from pathlib import Path

import pytest

from static_dist.launch import _cli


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


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Writes files, runs a command beside them, and gives what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, fails=False, **files):
        for name, lines in files.items():
            Path(name.replace("_", ".")).write_text("\n".join(lines.split(" / ")) + "\n")
        assert bool(_cli.run(arguments)) == fails, capsys.readouterr().err
        return "".join(capsys.readouterr())

    return run
