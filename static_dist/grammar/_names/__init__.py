"""JSON whose strings may be names from an index: `"x-catalog": true`.

`_schema` compiles a schema with holes, whatever the catalog. `_escapes` spells the index's tokens as JSON needs them.
`_constraint` runs that automaton and the index side by side.
"""
