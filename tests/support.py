"""Meshes, catalogs and a toy model that the tests share."""

import json
import os
import re
from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import pytest
from hypothesis import strategies as st
from jax.sharding import Mesh

import static_dist as sd
from static_dist import sharding
from static_dist._catalog import possible_item_ids
from static_dist._index import json_values
from tests import reference

ROOT = Path(__file__).parents[1]
STATES = 509


def slow(*cases):
    """These cases of a `parametrize`, left out of `make test`."""
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


def lacking(what, expected):
    """Skips the test, or fails it where `.ci/run` has said that the data or the hub is there."""
    (pytest.fail if os.environ.get(expected) else pytest.skip)(f"needs {what}")


def shared_file(name):
    path = ROOT.parent / "shared" / name
    if not path.exists():
        lacking(f"{name}, which is not part of the repository", "EXPECT_SHARED_DATA")
    return path


def hub_model(name, file="config.json"):
    try:
        huggingface_hub.hf_hub_download(name, file)
    except (huggingface_hub.errors.LocalEntryNotFoundError, huggingface_hub.errors.HfHubHTTPError):
        lacking(f"{name} from the Hugging Face hub", "EXPECT_HUB")
    return name


def make_mesh(*shape, names=("data", "index"), types=None):
    return Mesh(np.array(jax.devices("cpu")[: np.prod(shape)]).reshape(shape), names, axis_types=types)


def place(index, shape, **options):
    """On the default device if `shape` is None. On a mesh, every level is sharded, however small."""
    return sharding.place(index, shape and make_mesh(*shape), copy_bytes=0, **options)


def catalog(kind, length=4, vocab_size=40, count=600, seed=0):
    rng = np.random.default_rng(seed)
    ids = rng.integers(0, vocab_size, (3 if kind == "few" else count, length))
    if kind == "skewed":
        ids = (rng.zipf(1.4, ids.shape) * 7) % vocab_size
    if kind == "one prefix":
        ids[:, : length // 2] = ids[0, : length // 2]
    return ids


@st.composite
def catalogs(draw):
    """IDs and their vocabulary, at the sizes where the encoding changes."""
    vocab_size = draw(st.sampled_from([1, 2, 7, 33, 256, 257, 2048, 65_537]))
    kind = draw(st.sampled_from(["uniform", "skewed", "one prefix", "few"]))
    length, count = draw(st.sampled_from([1, 2, 3, 6, 8, 12, 70])), draw(st.sampled_from([1, 2, 50, 700]))
    return catalog(kind, length, vocab_size, count, draw(st.integers(0, 99))), vocab_size


def write_requests(path, prompts):
    lines = [json.dumps({"id": number, "prompt": prompt}) + "\n" for number, prompt in enumerate(prompts)]
    Path(path).write_text("".join(lines))


def read_answers(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def path_step(table, path, tokens, position):
    """A model whose logits depend on a hash of the whole path, so that a misplaced cache shows."""
    path = (path * 31 + tokens + position) % STATES
    return table[path], path


def path_step_many(table, path, tokens, position):
    logits = []
    for ahead in range(tokens.shape[-1]):
        own, path = path_step(table, path, tokens[..., ahead], position + ahead)
        logits.append(own)
    return jax.numpy.stack(logits, 2), path


class PathModel:
    def __init__(self, columns, batch, seed=0):
        self.table = np.random.default_rng(seed).standard_normal((STATES, columns), np.float32) * 2
        self.paths = np.arange(batch, dtype=np.int32)

    def logits_after(self, request):
        def logits(prefix):
            path = request
            for position, token in enumerate(prefix, 1):
                path = (path * 31 + token + position) % STATES
            return self.table[path]

        return logits

    def search(self, constraint, **options):
        return sd.beam_search(
            path_step, self.table, self.paths, constraint, self.table[self.paths], **options
        )

    def sample(self, constraint, **options):
        return sd.sample(path_step, self.table, self.paths, constraint, self.table[self.paths], **options)

    def compiled(self, constraint, **options):
        def search(table, paths, constraint):
            return sd.beam_search(path_step, table, paths, constraint, table[paths], **options)

        return jax.jit(search).lower(self.table, self.paths, constraint).compile()

    def check(self, result, ids, widths, **options):
        for request in range(len(self.paths)):
            assert_found(
                result, reference.beam_search(ids, self.logits_after(request), widths, **options), request
            )


def found(result, request=0):
    """[(ID, score)] of the valid slots, having checked the others."""
    tokens, scores, valid = (np.asarray(x)[request] for x in (result.tokens, result.scores, result.valid))
    assert (tokens.dtype, scores.dtype, valid.dtype) == (np.int32, np.float32, bool)
    count = valid.sum()
    assert valid[:count].all() and np.isfinite(scores[:count]).all()
    assert (tokens[count:] == -1).all() and (scores[count:] == -np.inf).all()
    lengths = np.asarray(result.lengths)[request]
    assert (
        not lengths[count:].any()
        and len({*tokens[:count][np.arange(tokens.shape[1]) >= lengths[:count, None]]}) <= 1
    )
    return [(tuple(tokens[slot, : lengths[slot]].tolist()), scores[slot].item()) for slot in range(count)]


def assert_found(result, expected, request=0):
    got = found(result, request)
    assert [one_id for one_id, _ in got] == [one_id for one_id, _ in expected]
    np.testing.assert_allclose([score for _, score in got], [score for _, score in expected], 1e-5, 1e-5)


def collectives(program):
    """[(operation, type, elements)] for each array that a collective of a compiled program gives."""
    operations = "all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute"
    return [
        (operation, dtype, int(np.prod([int(size) for size in sizes.split(",") if size])))
        for shapes, operation in re.findall(rf" = (.*?) ({operations})(?:-start)?\(", program)
        for dtype, sizes in re.findall(r"(\w+)\[([\d,]*)\]", shapes)
    ]


def fields_of(index, item_ids, names):
    """Each item's values, as answers give them: those of its lowest ID if it has several, and None if it is unknown."""
    found = {}
    if names:
        possible = possible_item_ids("item_ids", list(item_ids), index.contents.item_id_dtype)
        places, table = index.contents.field_rows(possible, names)
        columns = [json_values(table[name].combine_chunks()) for name in names]
        for item_id, *values in zip(possible[places].tolist(), *columns, strict=True):
            found.setdefault(str(item_id), dict(zip(names, values, strict=True)))
    return [found.get(str(item_id)) or dict.fromkeys(names) for item_id in item_ids]
