"""Compiles a regular language for the device.

A language (`_language`), from a pattern (`_regex`) or a schema, becomes an automaton over characters (`_automaton`),
then one over their UTF-8 bytes (`_utf8`), and then a table over classes of tokens (`_token_table`).
"""
