"""One module a command. Each has `define_flags(values)` and `run(values)`, and its docstring is its help."""
