"""Names on the hub, against a mock of its client."""

import json
import os
import subprocess
import sys
import uuid
from unittest import mock

import huggingface_hub
import pytest
from huggingface_hub import errors

from static_dist import models
from static_dist._hub import checkpoint_tokenizer, load_tokenizer, local_folder
from static_dist._hub._files import adapter_base
from tests import checkpoints


@pytest.fixture
def name():
    """A process keeps each name's commit, so each test has a name of its own."""
    return f"owner/model-{uuid.uuid4().hex}"


@pytest.fixture
def branches(monkeypatch, tmp_path):
    """Each branch's commit, which is a folder in `tmp_path`."""
    branches = {}

    def one_file(repository, file, *, revision):
        assert "@" not in repository
        path = tmp_path / branches.get(revision or "main", revision) / file
        if not path.exists():
            raise errors.LocalEntryNotFoundError(file)
        return str(path)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", one_file)
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda _, revision, **options: tmp_path / revision
    )
    return branches


def test_a_name_keeps_its_commit_and_can_be_pinned(name, branches, tmp_path):
    for commit, count in (("old", 5), ("new", 60)):
        (
            checkpoints.write_with_numpy(tmp_path / commit, checkpoints.catalog(count))
            / "tokenizer_config.json"
        ).unlink()
    branches.update(main="old", v2="new")
    assert local_folder(name) == tmp_path / "old"
    branches["main"] = "new"  # an upload between reading the settings and the weights
    for pinned, commit in ((name, "old"), (f"{name}@v2", "new"), (f"{name}@old", "old")):
        checkpoint = models.load_checkpoint(pinned)
        assert checkpoint.folder == tmp_path / commit
        assert load_tokenizer(pinned, None).vocab_size == checkpoint.vocab_size
    with pytest.raises(ValueError, match="after the @"):
        local_folder(f"{name}@")


def test_an_adapter_s_base_is_taken_at_its_revision(name, branches, tmp_path):
    (checkpoints.write_with_numpy(tmp_path / "tuned-on") / "tokenizer_config.json").unlink()
    (adapter := tmp_path / "adapter").mkdir()
    settings = {"base_model_name_or_path": name, "revision": "tuned-on"}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    branches["main"] = "adapter"
    assert adapter_base(local_folder(f"{name}-lora")) == f"{name}@tuned-on"
    assert checkpoint_tokenizer(f"{name}-lora").file == tmp_path / "tuned-on/tokenizer.json"
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "/elsewhere/llama"}))
    with pytest.raises(ValueError, match="set base_model_name_or_path"):
        adapter_base(adapter)


@pytest.mark.parametrize("load", [models.load_checkpoint, lambda name: load_tokenizer(name, None)])
@pytest.mark.parametrize(
    ("error", "cause"), [(errors.GatedRepoError, "gated"), (errors.RepositoryNotFoundError, "private")]
)
def test_a_closed_model_gets_the_advice_to_log_in(monkeypatch, name, load, error, cause):
    refusal = error("401 Client Error", response=mock.Mock(headers={}))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", mock.Mock(side_effect=refusal))
    with pytest.raises(ValueError, match=f"{cause}.*hf auth login"):
        load(name)


def test_a_new_process_that_is_offline_says_so(name, tmp_path):
    """The hub's client imports its parts on demand, and this process has them all already."""
    script = f"from static_dist._hub import local_folder; local_folder({name!r})"
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    ended = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert "is no folder, and the hub does not give it" in ended.stderr.splitlines()[-1]
