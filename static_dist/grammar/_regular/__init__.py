"""Compiles a regular language for the device.

A language (`_language`), from a pattern or a schema, becomes a table over classes of tokens (`_automaton`).
"""
