"""What `step` reads besides its arguments is never stale, and nothing else makes the search compile again."""

import functools
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import static_dist as sd
from static_dist._base import Setting
from tests import support

WEIGHTS = jnp.zeros(3)


def test_search_sample_and_score_see_new_weights_in_a_closure():
    constraint, traces = support.place(sd.build_index([[0, 0], [0, 1], [0, 2]]), None), []

    def step(params, cache, tokens, position):
        traces.append(position)
        return jnp.broadcast_to(weights, (*tokens.shape, 3)), cache

    model = step, None, (), constraint, jnp.zeros((1, 3))
    for best in (1, 2):
        weights = jnp.asarray(np.eye(3, dtype=np.float32)[best])
        assert sd.beam_search(*model, beam_size=1).tokens[0, 0, 1] == best
        assert sd.sample(*model, key=0, temperature=0).tokens[0, 0, 1] == best
        assert sd.score(*model, [[[0, 0], [0, 1], [0, 2]]]).scores.argmax() == best
    count = len(traces)
    sd.beam_search(*model, beam_size=1)
    assert len(traces) == count


class Server:
    scale = 1.0

    def __init__(self):
        self.layers = [{"table": np.zeros(3)}]
        self.options = types.SimpleNamespace(top=2)
        self._bias = jnp.zeros(3)
        self.requests = 0
        self.last_answer = np.zeros(3)
        self.calls = 0

    @property
    def bias(self):
        return self._bias

    def __call__(self):
        self.calls += 1
        return apply(self) * self.scale + self.bias


def apply(server):
    return server.layers[0]["table"][: server.options.top].sum() + WEIGHTS


FORMS = {
    "object": lambda server: server,
    "method": lambda server: server.__call__,
    "closure": lambda server: lambda: server(),
    "default": lambda server: lambda own=server: own(),
    "partial": lambda server: functools.partial(Server.__call__, server),
    "wrapped": lambda server: jax.checkpoint(lambda: server()),
}
CHANGES = {
    "in place": lambda server, patch: server.layers[0]["table"].fill(1),
    "entry": lambda server, patch: server.layers[0].update(table=jnp.ones(3)),
    "number": lambda server, patch: patch.setattr(server.options, "top", 3),
    "property": lambda server, patch: patch.setattr(server, "_bias", jnp.ones(3)),
    "class": lambda server, patch: patch.setattr(Server, "scale", 2.0),
    "global": lambda server, patch: patch.setattr(sys.modules[__name__], "WEIGHTS", jnp.ones(3)),
    "helper": lambda server, patch: patch.setattr(sys.modules[__name__], "apply", lambda server: 0),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("form", FORMS)
def test_the_key_changes_with_what_is_read_and_with_nothing_else(form, change, monkeypatch):
    server = Server()
    step = FORMS[form](server)
    before = Setting.of_function(step)
    server()
    server.requests += 1
    server.last_answer = np.ones(3)
    assert Setting.of_function(step) == before
    CHANGES[change](server, monkeypatch)
    assert Setting.of_function(step) != before


def test_another_index_of_the_same_sizes_keeps_the_key():
    def step():
        return index.vocab_size

    index = sd.build_index([[0, 1]])
    before = Setting.of_function(step)
    index = sd.build_index([[1, 1], [1, 0]])
    assert Setting.of_function(step) == before
