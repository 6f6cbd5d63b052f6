"""Constraints from a regular expression, a JSON Schema or a Lark grammar. They need the `grammar` extra.

A source that is a regular language, and small enough, is compiled to a table on the device. Any other gets its
masks from llguidance on the host, and its finished outputs are checked there. `_names` puts an index inside JSON.
"""

from static_dist.grammar._compile import (
    DEFAULT_LENGTH,
    JsonSchema,
    Where,
    catalog_schema,
    from_json_schema,
    from_lark,
    from_regex,
    schema_text,
)
from static_dist.grammar._grammar import Grammar
from static_dist.grammar._names._constraint import CatalogGrammar, CatalogSchema

__all__ = ["CatalogGrammar", "Grammar", "from_json_schema", "from_lark", "from_regex"]
