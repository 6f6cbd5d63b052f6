"""Files with one row a line: a text to tokenize, or an item id and then its ID or text."""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator

import numpy as np

from static_dist._catalog.formats import _columns
from static_dist._catalog.formats._files import OpenFile
from static_dist._catalog.formats._options import BATCH_BYTES, BATCH_ROWS, ReadOptions, Rows, rows_of_entries
from static_dist._catalog.rows import _id_text
from static_dist._catalog.rows._chunks import name_among

_LONGEST_LINE = 2**20
_SAMPLE_LINES = 200
_PLAIN_WORD = re.compile(r"[\w.-]+")
_NO_CSV_CELL = re.compile(r'[^,;|"]+')
_PRODUCT_CODE = re.compile(r"(?=.*\d)(?:[A-Z0-9_-]{8,}|[a-z]+[_-]\d+|[0-9a-f-]{16,})")
_PIECES = "|\u2581"  # starts a text that is cut into SentencePiece tokens already, with a bar before each
_SAY_WHICH = "Set item_first to true if it is (--item_first), or to false if it is not (--noitem_first)"


def read_lines(file: OpenFile, options: ReadOptions) -> Iterator[Rows]:
    """Without an encoder, this is for files of which `holds_items_and_ids` is true."""
    item_first = options.encoder is None or _texts_start_with_items(file, options)
    header = _header(file, options)
    for batch in _batches(_lines(file, options, has_header=header is not None)):
        numbers, texts = zip(*batch, strict=True)
        name = name_among(lambda number: f"{file.path}, line {number}", np.array(numbers))
        items = None
        entries: list[str | list[str]] = list(texts)
        if item_first:
            pairs = [_split(text) for text in texts]
            for row, (word, rest) in enumerate(pairs):
                if not rest:
                    raise ValueError(f"{name(row)}: has no ID after the item id {word!r:.60}")
            items = [word for word, _ in pairs]
            entries = [rest.split("|")[1:] if rest.startswith(_PIECES) else rest for _, rest in pairs]
        rows = rows_of_entries(entries, items, name, options, "first word of each line")
        layout = dataclasses.replace(
            rows.layout,
            columns=() if header is None else (header,),
            header=options.header,
            item_first=item_first or options.item_first,
        )
        yield dataclasses.replace(rows, layout=layout, untyped=item_first)


def item_ids(file: OpenFile, options: ReadOptions, as_text: bool) -> list[int | str]:
    """With `as_text`, a whole line may be an item id."""
    declared = options.stored.item_first if options.item_first is None else options.item_first
    item_first = not as_text or (
        _tokens_follow_words(_sample(file, options)) if declared is None else declared
    )
    lines = _lines(file, options, has_header=_header(file, options) is not None)
    return [_split(text)[0] if item_first else text for _, text in lines]


def has_columns(file: OpenFile, options: ReadOptions) -> bool:
    """Whether the lines are the rows of a table, with tabs between the cells."""
    return _most("\t" in text for text in _sample(file, options))


def holds_items_and_ids(file: OpenFile, options: ReadOptions) -> bool:
    """Whether the lines are such as `B001 <a_1><b_2>`, and not those of a CSV file."""
    if options.item_first is False:
        return False
    texts = _sample(file, options)
    pairs = [_split(text) for text in texts]
    if not pairs or not _NO_CSV_CELL.fullmatch(pairs[0][0]):
        return False
    if options.item_first:
        return _most(rest for _, rest in pairs)
    if has_columns(file, options) or not _id_text.parse(pairs[0][1]):
        return False
    if options.stored.item_first:
        return True
    fits = [_PLAIN_WORD.fullmatch(word) and _id_text.looks_like_id(rest) for word, rest in pairs]
    if not _most(fits):
        return False
    if _most(fit and not _id_text.parse(text) for fit, text in zip(fits, texts, strict=True)):
        return True
    # Most lines are IDs as they stand. But in "7 1-2-3" the first number is set apart from the others.
    set_apart = all(word.isdecimal() and re.fullmatch(r"\d+([-,_]\d+)+", rest) for word, rest in pairs)
    has_letters = any(re.search("[A-Za-z]", word) and _id_text.parse(rest) for word, rest in pairs)
    if (set_apart or has_letters) and not options.stored.columns and _distinct([word for word, _ in pairs]):
        raise ValueError(
            f"{file.path}: in {texts[0]!r:.60}, the first number may be an item id. {_SAY_WHICH}"
        )
    return False


def _texts_start_with_items(file: OpenFile, options: ReadOptions) -> bool:
    declared = options.stored.item_first if options.item_first is None else options.item_first
    if declared is not None:
        return declared
    texts = _sample(file, options)
    if has_columns(file, options):
        raise ValueError(
            f"{file.path}: its lines have columns, with tabs between them. To read it as a table, set id_columns to "
            "the column of text, and item_column; without a header they are named column0, column1 and so on. "
            "To tokenize whole lines, set item_first to false (--noitem_first)"
        )
    if _tokens_follow_words(texts):
        return True
    pairs = [_split(text) for text in texts]
    words = [word for word, _ in pairs]
    rests = [rest for _, rest in pairs]
    counts_up = len(words) > 1 and any(
        words == [str(n + start) for n in range(len(words))] for start in (0, 1)
    )
    are_keys = counts_up or (all(map(_PRODUCT_CODE.fullmatch, words)) and _distinct(words))
    if are_keys and all(rests) and 2 * len(set(rests)) > len(rests):
        raise ValueError(f"{file.path}: in {texts[0]!r:.60}, the first word may be an item id. {_SAY_WHICH}")
    return False


def _tokens_follow_words(texts: list[str]) -> bool:
    """Whether each line is a word of its own and then token strings."""
    pairs = [_split(text) for text in texts]
    words = {word for word, _ in pairs if "<" not in word}
    spelled = (_id_text.numbered_tags(rest) or rest.startswith(_PIECES) for _, rest in pairs)
    return 2 * len(words) > len(pairs) and _most(spelled)


def _header(file: OpenFile, options: ReadOptions) -> str | None:
    """The line that is a header, if there is one."""
    with file.plain.open(encoding="utf-8-sig", errors="replace") as stream:
        lines = iter(lambda: stream.readline(_LONGEST_LINE), "")
        first = next(itertools.islice(lines, options.skip_lines or 0, None), "").strip()
    if options.header is not None:
        return first if options.header else None
    if options.stored.header and options.stored.columns == (first,):
        return first
    word, rest = _split(first)
    names_columns = _columns.names_items(word) and _columns.names_id(rest) and not _id_text.parse(rest)
    return first if names_columns and options.encoder is None else None


def _lines(file: OpenFile, options: ReadOptions, has_header: bool) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number, and without the spaces around it."""
    with file.plain.open(encoding="utf-8-sig") as stream:
        numbered = enumerate(iter(lambda: stream.readline(_LONGEST_LINE), ""), 1)
        try:
            for number, line in itertools.islice(numbered, (options.skip_lines or 0) + has_header, None):
                if "\0" in line:
                    raise UnicodeError
                if len(line) == _LONGEST_LINE:
                    raise ValueError(f"{file.path}, line {number}: has {_LONGEST_LINE:,} characters or more")
                if text := line.strip():
                    yield number, text
        except UnicodeError:
            raise ValueError(f"{file.path} is not UTF-8 text") from None


def _sample(file: OpenFile, options: ReadOptions) -> list[str]:
    """The first rows, to guess from. A file that is not text gives some nonsense, and its reader refuses it."""
    skipped = (options.skip_lines or 0) + (_header(file, options) is not None)
    with file.plain.open(encoding="utf-8-sig", errors="replace") as stream:
        lines = itertools.islice(iter(lambda: stream.readline(2**14), ""), skipped, None)
        return list(itertools.islice(filter(None, map(str.strip, lines)), _SAMPLE_LINES))


def _batches(lines: Iterable[tuple[int, str]]) -> Iterator[list[tuple[int, str]]]:
    held: list[tuple[int, str]] = []
    size = 0
    for line in lines:
        held.append(line)
        size += len(line[1])
        if size >= BATCH_BYTES // 4 or len(held) == BATCH_ROWS:  # each token becomes a Python integer
            yield held
            held = []
            size = 0
    if held:
        yield held


def _split(text: str) -> tuple[str, str]:
    """The first word, and the rest."""
    word, rest, *_ = [*text.split(maxsplit=1), "", ""]
    return word, rest


def _most(verdicts: Iterable[object]) -> bool:
    """At least half, so that a bad row is reported as one, and does not change how the file is read."""
    flags = list(map(bool, verdicts))
    return 2 * sum(flags) >= len(flags) > 0


def _distinct(words: list[str]) -> bool:
    return len(set(words)) == len(words) > 0
