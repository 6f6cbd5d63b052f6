"""The table from an index's codes to a checkpoint's tokens."""

import collections
import os
import re
import string
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np

from static_dist._catalog import Reading
from static_dist._hub import load_tokenizer, matching_tokenizer
from static_dist._index._index import Index

_Spelling = Callable[[int, int], str]  # a token's name, from the level and the code
_NUMBERED_NAME = re.compile(r"(<[^<>]*?)(\d+)(\|?>)")
_NAMES_OF_NO_CODE = (
    "<0x",
    "<extra_id_",
    "<unused",
    "<|reserved_",
)  # bytes, and spare tokens that codes may reuse


@runtime_checkable
class _TransformersTokenizer(Protocol):
    eos_token_id: int | None

    def get_vocab(self) -> dict[str, int]: ...


_TokenizerSource = str | os.PathLike[str] | _TransformersTokenizer


class MissingTokensError(ValueError):
    """The tokenizer lacks tokens that items use. `token_map` has -1 for them."""

    def __init__(self, message: str, token_map: np.ndarray | None = None):
        super().__init__(message)
        self.token_map = token_map


def make_token_map(
    index: Index, tokenizer: _TokenizerSource, token_format: str | Sequence[str] | None = None
) -> np.ndarray:
    """The `token_map` of a search: each code's token in a model, or -1 for an unused code that has none.

    The tokens are looked up by name, spelled as the index's catalog spelled them, such as `<a_12>`. If the catalog
    had bare numbers and was read with `level_offsets`, those numbers are taken to be the model's tokens.

    Args:
      index: the index to be searched.
      tokenizer: a checkpoint's folder or hub name, a `tokenizer.json`, or a tokenizer of transformers.
      token_format: how the tokenizer spells a code, for a catalog that does not say. It is one template for every
        level, or one for each, with `{code}` and perhaps `{letter}` (a, b, ...) or `{level}` (0, 1, ...).
        For example, `"<{letter}_{code}>"`.

    Returns:
      int32 [length, vocab_size]. An index that was built with this tokenizer gets one row, for every level.
    """
    if not isinstance(index, Index):
        raise ValueError(
            f"make_token_map takes an Index, such as constraint.index, not {type(index).__name__}"
        )
    vocabulary = _vocabulary(tokenizer)
    reading = index.reading or Reading()
    if token_format is not None:
        return _by_name(index, tokenizer, vocabulary, _spelling(token_format, index))
    if reading.tokenizer is not None:
        _check_same_tokens(index, reading, tokenizer, vocabulary)
        tokens = np.arange(index.vocab_size, dtype=np.int32)
        return np.where(tokens <= max(vocabulary.values()), tokens, -1)[None]
    if reading.code_formats is not None:
        return _by_name(index, tokenizer, vocabulary, reading.spell)
    if reading.level_offsets:
        table = np.add.outer(reading.level_offsets, np.arange(index.vocab_size))
        table = np.where(np.isin(table, list(vocabulary.values())), table, -1).astype(np.int32)
        _check_complete(table, index, lambda level, code: f"number {reading.level_offsets[level] + code}")
        return table
    raise ValueError(
        "the index does not say how its codes are spelled as tokens, so set token_format, "
        'such as "<{letter}_{code}>" for <a_12><b_7>'
    )


def codebooks_digest(index: Index) -> str | None:
    codebooks = index.codebooks
    return None if codebooks is None else f"{zlib.crc32(codebooks.tobytes()):08x}"


def check_trained_for(index: Index, trained_for: Mapping[str, Any]) -> None:
    """After a refit, the same tokens name other items."""
    learned = trained_for.get("codebooks")
    if learned is not None and codebooks_digest(index) not in (None, learned):
        raise ValueError(
            "the model was trained on IDs from other codebooks than this index has, as after --refit or a build "
            "into a new folder; train a new model on this index, or build it with --ids_from=THE_OLD_INDEX"
        )


def check_offsets(index: Index, tokenizer: _TokenizerSource, offsets: Sequence[int]) -> None:
    """Refuses offsets that the tokens' names contradict. The search would rank items by other items' scores."""
    vocabulary = _vocabulary(tokenizer)
    reading = index.reading or Reading()
    numbered = {
        token: (name, match[1], int(match[2]))
        for name, token in vocabulary.items()
        if (match := _NUMBERED_NAME.fullmatch(name)) and not name.startswith(_NAMES_OF_NO_CODE)
    }
    # A series in numeric order may count from elsewhere than the codes do, as <sid_256> does at a second level.
    distances = collections.defaultdict(set)
    for token, (_, series, number) in numbered.items():
        distances[series].add(token - number)
    for level, (offset, in_use) in enumerate(zip(offsets, index.codes_in_use(), strict=True)):
        codes = [code for code in np.flatnonzero(in_use).tolist() if code != index.end_token]
        for code in codes if reading.code_formats else ():
            if vocabulary.get(name := reading.spell(level, code), offset + code) != offset + code:
                raise ValueError(
                    f"level_offsets makes {name} the token {offset + code}, but the tokenizer has it as "
                    f"{vocabulary[name]}; leave level_offsets out"
                )
        named = {code: numbered[offset + code] for code in codes if offset + code in numbered}
        is_one_series = len({series for _, series, _ in named.values()}) == 1
        for code, (name, series, number) in named.items():
            if number != code and not (is_one_series and len(distances[series]) == 1):
                raise ValueError(
                    f"level_offsets makes code {code} of level {level} the token {name}, and these tokens do not lie "
                    "in the order of the codes; in place of level_offsets, set token_format to how they are named, "
                    "such as '<{letter}_{code}>' for <a_12><b_7>"
                )


def _vocabulary(tokenizer: _TokenizerSource) -> Mapping[str, int]:
    if isinstance(tokenizer, _TransformersTokenizer):
        return tokenizer.get_vocab()
    return load_tokenizer(tokenizer, end_token=0).vocabulary  # with any end token, none is looked for


def _spelling(token_format: str | Sequence[str], index: Index) -> _Spelling:
    levels = index.length if index.end_token is None else index.length - 1
    templates = [token_format] if isinstance(token_format, str) else list(token_format)
    if len(templates) not in (1, levels):
        raise ValueError(f"token_format must be one template, or one for each of the {levels} levels")

    def spell(level: int, code: int) -> str:
        letter = string.ascii_lowercase[level : level + 1]
        return templates[level % len(templates)].format(code, code=code, level=level, letter=letter)

    for level, template in enumerate(templates):
        try:
            has_code = spell(level, 0) != spell(level, 1)
        except (AttributeError, LookupError, TypeError, ValueError):
            has_code = False
        if not has_code:
            raise ValueError(
                f"token_format must hold {{code}}, and may hold {{letter}} and {{level}}; not {template!r:.60}"
            )
    return spell


def _by_name(
    index: Index, tokenizer: _TokenizerSource, vocabulary: Mapping[str, int], spell: _Spelling
) -> np.ndarray:
    table = np.full((index.length, index.vocab_size), -1, np.int32)
    for level in range(index.length if index.end_token is None else index.length - 1):
        table[level] = [vocabulary.get(spell(level, code), -1) for code in range(index.vocab_size)]
    if index.end_token is not None:
        table[:, index.end_token] = _end_token(tokenizer)
    _check_complete(table, index, lambda level, code: repr(spell(level, code)))
    return table


def _end_token(tokenizer: _TokenizerSource) -> int:
    if not isinstance(tokenizer, _TransformersTokenizer):
        return load_tokenizer(tokenizer, None).end_token
    if tokenizer.eos_token_id is None:
        raise ValueError("IDs of varying length need an end token, and the tokenizer has no eos_token")
    return tokenizer.eos_token_id


def _check_complete(table: np.ndarray, index: Index, name: _Spelling) -> None:
    lacking = np.argwhere(index.codes_in_use() & (table < 0))
    if len(lacking):
        level, code = lacking[0].tolist()
        others = f", and {len(lacking) - 1:,} more" if len(lacking) > 1 else ""
        raise MissingTokensError(
            f"the tokenizer lacks the token {name(level, code)}, which items use at level {level}{others}; "
            "add such tokens to the checkpoint, or set token_format if it spells them in another way",
            table,
        )


def _check_same_tokens(
    index: Index, reading: Reading, tokenizer: _TokenizerSource, vocabulary: Mapping[str, int]
) -> None:
    """The index's own tokenizer will do, and so will one that has only gained tokens."""
    if isinstance(tokenizer, str | os.PathLike) and matching_tokenizer(
        tokenizer, 0, reading.tokenizer_digest
    ):
        return
    own = reading.load_tokenizer()
    assert own is not None
    for token in np.flatnonzero(index.codes_in_use().any(0)).tolist():
        name = own.library.id_to_token(token)
        if vocabulary.get(name or "") != token:
            raise ValueError(
                f"the index was built with another tokenizer, {reading.tokenizer}, in which {name!r} is token "
                f"{token}; build it again with this model's"
            )
