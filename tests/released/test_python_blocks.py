"""The Python blocks of each release's pages run, in order."""

import ast
import subprocess
import sys

import pytest

from tests import support
from tests.project.test_docs import PAGES, examples
from tests.released.pages import COMMITS, blocks, pages

pytestmark = pytest.mark.slow

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def statements(script):
    return [ast.dump(statement) for statement in ast.parse(script).body]


def scripts():
    """Each page's script, unless one that is run anyway, of today's manual or a later release, begins with it."""
    running = [statements(examples(page)) for page in PAGES]
    for release in reversed(COMMITS):
        for page, text in pages(release).items():
            script = "\n".join(blocks(release, page, "python"))
            own = statements(script)
            if not any(other[: len(own)] == own for other in running):
                running.append(own)
                marks = [pytest.mark.torch] if text.startswith("<!-- test: torch") else []
                yield pytest.param(script, marks=marks, id=f"{release}-{page}")


@pytest.fixture
def python(tmp_path):
    def run(*parts):
        done = subprocess.run([sys.executable, "-c", "\n".join(parts)], cwd=tmp_path, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode()

    return run


@pytest.mark.parametrize("script", list(scripts()))
def test_a_page_runs(python, script):
    if SMOLLM in script:
        support.hub_model(SMOLLM)
    if "import transformers" in script:
        pytest.importorskip("torch")
    assert python(script, "print('finished')").endswith("finished\n")


def test_the_grammar_fragment(python):
    support.hub_model(SMOLLM)
    model = """
import numpy as np
from static_dist import sharding
mesh = sharding.load_mesh("cpu-1")
params, cache, first_logits = None, (), np.zeros((1, 49152), np.float32)
def step(params, cache, tokens, position):
    return np.zeros((*tokens.shape, 49152), np.float32), cache
"""
    check = "print(bool(result.valid[0, 0]) and person.accepts(result.tokens[0, 0]))"
    assert python(model, *blocks("0.1.0", "docs/grammars.md", "py"), check) == "True\n"


@pytest.mark.torch
def test_the_transformers_fragment(python):
    pytest.importorskip("torch")
    model = """
import torch, transformers
sizes = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
model, inputs = transformers.GPT2LMHeadModel(sizes).eval(), {"input_ids": torch.tensor([[5, 6]])}
generate = model.generate
model.generate = lambda **options: print(index.items(generate(**options)[0, 2:].numpy()))
"""
    page = "0.1.0", "docs/text.md"
    assert python(*blocks(*page, "python"), model, *blocks(*page, "py")) in ("[0]\n", "[1]\n", "[2]\n")
