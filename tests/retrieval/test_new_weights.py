"""An engine for a checkpoint that has been replaced."""

import dataclasses
import gc
import weakref
from pathlib import Path

import jax
import pytest

import static_dist as sd
from static_dist.grammar import from_regex
from static_dist.retrieval import Engine, EngineOptions
from tests import checkpoints
from tests.launch.models import toy

IDS = checkpoints.catalog()[:, :2]
SPELLED = ["".join(checkpoints.spell(one_id)) for one_id in IDS]


def test_programs_are_shared_only_if_all_but_the_weights_is_equal_and_they_hold_no_weights(tmp_path):
    checkpoints.write_with_numpy(tmp_path, IDS)
    engine = Engine.load(sd.build_index(SPELLED), EngineOptions.of(checkpoint=tmp_path))
    programs = engine.model.backend.programs
    search = engine.model.backend._search
    weight = weakref.ref(max(jax.tree.leaves(engine.model.backend._params), key=lambda leaf: leaf.size))

    checkpoints.write_with_numpy(tmp_path, IDS, seed=1)
    engine = engine.with_model(engine.options.model)
    gc.collect()
    assert engine.model.backend._search is search and weight() is None
    for ids, settings in ((IDS, {"rope_theta": 77.0}), ([*IDS, [77, 0]], {})):
        checkpoints.write_with_numpy(tmp_path, ids, **settings)
        assert engine.with_model(engine.options.model).model.backend.programs != programs


def test_a_grammar_needs_the_tokens_that_it_was_made_for(tmp_path, tokenizer_file):
    text = Path(tokenizer_file).read_text()
    (tmp_path / "tokenizer.json").write_text(text.replace("<|think|>", "<|other|>"))
    engine = Engine.load(
        from_regex("yes|ab", tokenizer_file), EngineOptions.of(model=toy, tokenizer=tokenizer_file)
    )
    assert engine.with_model(engine.options.model).task.allowed is engine.task.allowed
    with pytest.raises(ValueError, match="made for the old model's tokenizer"):
        engine.with_model(dataclasses.replace(engine.options.model, tokenizer=tmp_path / "tokenizer.json"))
