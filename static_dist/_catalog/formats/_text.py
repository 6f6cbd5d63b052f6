"""Makes IDs from texts, and from lists of token strings, with a language model's tokenizer."""

import dataclasses
import functools
import itertools
import json
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from static_dist._base import MAX_LENGTH, RowName
from static_dist._catalog.rows import _id_text
from static_dist._catalog.rows._chunks import name_among
from static_dist._catalog.rows._item_ids import check_unicode
from static_dist._catalog.rows._ragged import Ragged
from static_dist._hub import Tokenizer

_MAX_CHARACTERS = 64 * MAX_LENGTH
_BATCH_CHARACTERS = 2**18  # the library's result takes about 100 bytes a token
_NAMED_TEXTS = 5
_TAG = re.compile(r"(<[^<>]+>)")


@dataclasses.dataclass(frozen=True)
class TextEncoder:
    tokenizer: Tokenizer
    text_prefix: str
    allow_unknown: bool

    def has_token(self, token: str) -> bool:
        return token in self.tokenizer.vocabulary

    def encode(self, entries: Sequence[object], name: RowName) -> Ragged:
        """Each entry is a text or a list of token strings."""
        checked = [self._checked(entry, row, name) for row, entry in enumerate(entries)]
        check_unicode((entry if isinstance(entry, str) else "" for entry in checked), name, "the text")
        ends = np.cumsum([len(entry) for entry in checked], dtype=np.int64)
        bounds = [0, *(np.flatnonzero(np.diff(ends // _BATCH_CHARACTERS)) + 1).tolist(), len(checked)]
        return Ragged.joined(
            [
                self._encode_batch(checked[start:stop], name_among(name, range(start, stop)))
                for start, stop in itertools.pairwise(bounds)
            ]
        )

    def _checked(self, entry: object, row: int, name: RowName) -> str | list[int]:
        """A text to tokenize, or the tokens that the entry names."""
        if isinstance(entry, list | tuple) and entry and all(isinstance(token, str) for token in entry):
            return self._looked_up(entry, row, name)
        if not isinstance(entry, str) or not entry.strip() or len(entry) > _MAX_CHARACTERS:
            has_tokens = isinstance(entry, list) and entry and isinstance(entry[0], int)
            raise ValueError(
                f"{name(row)}: expected text of 1 to {_MAX_CHARACTERS:,} characters, got {entry!r:.60}"
                + ("; if these are tokens already, leave out tokenizer" if has_tokens else "")
            )
        if len(tags := _id_text.numbered_tags(entry)) > 1 and any(map(self._has_similar_token, tags)):
            if entry.startswith("["):  # a list, saved in a CSV file
                return self._looked_up(_TAG.findall(entry), row, name)
            # The tokenizer would spell out a special token, and one that it lacks, letter by letter.
            if not all(map(self.has_token, tags)) or any(map(self._is_special, _TAG.findall(entry))):
                return self._looked_up(list(filter(None, _TAG.split(entry))), row, name, text_between=True)
        return entry

    def _looked_up(
        self, pieces: Sequence[str], row: int, name: RowName, text_between: bool = False
    ) -> str | list[int]:
        """The numbers of these tokens. With `text_between`, pieces that spell no code may be any text."""
        vocabulary = self.tokenizer.vocabulary
        if not any(map(self._has_similar_token, pieces)) and _id_text.numbered_tags("".join(pieces)):
            return "".join(pieces)  # this tokenizer has no tokens for codes, so its model reads them as text
        tokens = list(self._prefix_tokens)
        for piece in pieces:
            if (
                text_between
                and not _id_text.numbered_tags(piece)
                and not (piece[0] == "<" and piece in vocabulary)
            ):
                tokens += self.tokenizer.encode([piece])[0]
            elif piece in vocabulary:
                tokens.append(vocabulary[piece])
            else:
                raise ValueError(
                    f"{name(row)}: the tokenizer has no token {piece!r:.60}; "
                    "is it the one that the model was trained with?"
                )
        return tokens

    def _encode_batch(self, entries: list[str | list[int]], name: RowName) -> Ragged:
        texts = [
            self._prefix + unicodedata.normalize("NFC", entry) for entry in entries if isinstance(entry, str)
        ]
        try:
            encoded = iter(self.tokenizer.encode(texts))
        except Exception as error:  # the library raises nothing narrower
            raise ValueError(f"{name(0)}, or a later row: the tokenizer fails: {error}") from None
        lists = [next(encoded) if isinstance(entry, str) else entry for entry in entries]
        if not self.allow_unknown:
            self._refuse_unknown(entries, lists, name)
        sizes = np.fromiter(map(len, lists), np.int64, len(lists))
        tokens = np.fromiter(itertools.chain.from_iterable(lists), np.int32, sizes.sum())
        return Ragged.from_flat(tokens, sizes, self.tokenizer.end_token, name)

    def _refuse_unknown(self, entries: list[str | list[int]], lists: list[list[int]], name: RowName) -> None:
        unknown = _unknown_token(self.tokenizer)
        texts = {row: entry for row, entry in enumerate(entries) if isinstance(entry, str)}
        if unknown is None:
            dropped = self._dropped_letters("".join(texts.values()))
            rows = [row for row, text in texts.items() if dropped and not dropped.isdisjoint(text)]
        else:
            rows = [row for row in texts if unknown in lists[row]]
        if rows:
            listed = ", ".join(f"{texts[row]!r:.60}" for row in rows[:_NAMED_TEXTS])
            raise ValueError(
                f"{name(rows[0])}: the tokenizer does not know all characters of {listed}"
                f"{' and others' if len(rows) > _NAMED_TEXTS else ''}, so different texts could get the same ID. "
                "Remove them, use another tokenizer, or set allow_unknown (--allow_unknown)"
            )

    def _dropped_letters(self, text: str) -> set[str]:
        """A tokenizer that has no unknown token leaves out what it does not know."""
        letters = list(filter(str.isalnum, set(text)))
        without, *each = self.tokenizer.encode(["a", *("a" + letter for letter in letters)])
        return {letter for letter, tokens in zip(letters, each, strict=True) if tokens == without}

    def _is_special(self, piece: str) -> bool:
        return self.tokenizer.vocabulary.get(piece) in self.tokenizer.special_tokens

    def _has_similar_token(self, piece: str) -> bool:
        """Whether the tokenizer has this token, or one that differs from it only in its number."""
        return piece in self.tokenizer.vocabulary or _without_number(piece) in self._tag_stems

    @functools.cached_property
    def _tag_stems(self) -> set[str]:
        return {
            _without_number(token) for token in self.tokenizer.vocabulary if _id_text.numbered_tags(token)
        }

    @functools.cached_property
    def _prefix(self) -> str:
        """Many SentencePiece tokenizers put a space before every text themselves, which then is the prefix's."""
        if not self.text_prefix.startswith(" "):
            return self.text_prefix
        [tokens] = self.tokenizer.encode([" a"])
        spelled = "".join(self.tokenizer.library.id_to_token(token) or "" for token in tokens)
        return self.text_prefix[1:] if spelled.startswith("\u2581\u2581") else self.text_prefix

    @functools.cached_property
    def _prefix_tokens(self) -> list[int]:
        return self.tokenizer.encode([self._prefix])[0] if self._prefix else []


def _without_number(tag: str) -> str:
    return re.sub(_id_text.TAG_NUMBER, ">", tag)


@functools.lru_cache(8)
def _unknown_token(tokenizer: Tokenizer) -> int | None:
    model = json.loads(tokenizer.library.to_str())["model"]
    return model["unk_id"] if "unk_id" in model else tokenizer.vocabulary.get(model.get("unk_token"))
