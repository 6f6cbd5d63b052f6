"""Constraints from a regular expression, a JSON Schema or a Lark grammar. They need the `grammar` extra."""

from static_dist.grammar._compile import (
    DEFAULT_LENGTH as _DEFAULT_LENGTH,
    Where as _Where,
    from_json_schema,
    from_lark,
    from_regex,
)
from static_dist.grammar._engine import engine_tokenizer as _engine_tokenizer
from static_dist.grammar._grammar import Grammar

__all__ = ["Grammar", "from_json_schema", "from_lark", "from_regex"]
