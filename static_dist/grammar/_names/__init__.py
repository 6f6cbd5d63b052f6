"""JSON whose strings may be names from an index: `"x-catalog": true`.

`_narrow` rewrites a schema so that an automaton can hold it, and `_schema` compiles that for any catalog.
`_escapes` spells the index's tokens as JSON needs them. `_constraint` runs that automaton and the index side by side.
"""
