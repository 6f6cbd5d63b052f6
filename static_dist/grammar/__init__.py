"""Constraints from a regular expression, a JSON Schema or a Lark grammar. They need the `grammar` extra."""

from static_dist.grammar._compile import from_json_schema, from_lark, from_regex
from static_dist.grammar._grammar import Grammar

__all__ = ["Grammar", "from_json_schema", "from_lark", "from_regex"]
