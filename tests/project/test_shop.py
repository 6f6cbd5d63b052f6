"""The README's path from products and purchases to answers, as it is written there."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import static_dist as sd
from static_dist.launch.cluster._cluster import free_port
from tests import support

pytestmark = pytest.mark.torch


def test_the_readme_and_transformers_agrees(tmp_path, monkeypatch):
    pytest.importorskip("sentence_transformers")
    import transformers

    support.hub_model("sentence-transformers/all-MiniLM-L6-v2")
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(support.ROOT / "examples")
    section = (support.ROOT / "README.md").read_text().partition("### From products and purchases")[2]
    start, ask = re.findall(r"```sh\n(.*?)```", section, re.DOTALL)[:2]
    script = f"""
        python() {{ {shlex.quote(sys.executable)} "$@"; }}
        static-dist() {{ python -m static_dist.launch "$@" >&2; }}
        curl() {{ command curl --silent --fail "$@"; echo; }}
        trap 'trap "" TERM; kill 0' EXIT
        {start}
        until curl 127.0.0.1:8000/readyz --write-out '%{{http_code}}' | grep -q 200$; do kill -0 $!; sleep 0.5; done
        {ask}
    """.replace("8000", str(free_port()))
    environment = os.environ | {"PYTHONPATH": str(support.ROOT), "no_proxy": "127.0.0.1"}
    printed = subprocess.check_output(["bash", "-ec", script], env=environment, start_new_session=True)
    before, after = (json.loads(line)["results"] for line in printed.splitlines() if line)
    assert [result["items"][0].partition("-")[2] for result in before] == ["sleeping-bag"] * 3
    assert after[0]["items"] == ["bag"]

    model = transformers.AutoModelForCausalLM.from_pretrained("model")
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    [tent] = sd.load_index("index").ids_of("basic-tent")
    for result in [*before, *after]:
        text = "".join(
            f"<{letter}_{code}>" for letter, code in zip("abcd" * 2, tent + result["tokens"], strict=True)
        )
        tokens = tokenizer(text, return_tensors="pt").input_ids
        by_token = model(tokens[:, :-1]).logits.log_softmax(-1).gather(-1, tokens[:, 1:, None])
        assert by_token[0, -4:].sum().item() == pytest.approx(result["score"], abs=1e-3)
