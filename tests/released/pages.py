"""The code blocks of each release's README and docs, from git's history, with the changelog's upgrade steps applied."""

import functools
import io
import os
import re
import subprocess
import tarfile
import textwrap

import pytest

from tests.support import ROOT

COMMITS = {"0.1.0": "9b1716f", "0.2.0": "e4a8fcf"}

# Each break in CHANGELOG.md that touches a block: a pattern, and what the upgrade step puts in its place.
UPGRADES = [
    (r"--tokenizer=(\S+) +--model=examples.language.smollm:factory", r"--checkpoint=\1"),
    (r"(?m) decode (?!.*--(checkpoint|model)=)(?=--.*$)", " decode --model=untrained "),
    (r"--model=examples.cold_start.serve:factory", "--checkpoint=cold-start/checkpoint"),
    (r"--set=prices.csv", r"\g<0> --empty=clear"),
    (r"(summary.format_version, .*) == \(2,", r"\1 == (3,"),
]


@functools.cache
def pages(release):
    """{path: text}"""
    command = ["git", "archive", COMMITS[release], "README.md", "docs/*.md"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        reason = f"needs the commit {COMMITS[release]} in git's history"
        pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason, allow_module_level=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        return {file.name: files.extractfile(file).read().decode() for file in files if file.isfile()}


def blocks(release, page, language):
    found = re.findall(rf"```{language}\n(.*?) *```", pages(release)[page], re.DOTALL)
    return [upgraded(textwrap.dedent(block).replace("\\\n", "")) for block in found]


def upgraded(block):
    for pattern, replacement in UPGRADES:
        block = re.sub(pattern, replacement, block)
    return block
