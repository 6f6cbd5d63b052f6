"""Lists the installed code's public surface, a line an entry, and says what a later list breaks of an earlier one.

python -P tests/released/surface.py > tests/released/VERSION/surface.txt
python -P tests/released/surface.py static_dist.hf > tests/released/VERSION/surface-torch.txt
"""

import ast
import contextlib
import dataclasses
import importlib
import inspect
import io
import re
import runpy
import sys
import typing
from inspect import Parameter
from unittest import mock

import static_dist as sd
from static_dist import sharding

MODULES = ["static_dist", "static_dist.sharding", "static_dist.grammar", "static_dist.launch"]
# These may take `**changes` and hand them on. They are listed by the keywords that they really accept.
FORWARDED = {
    "static_dist.update_index": sd.Index.update,
    "static_dist.IndexConstraint.update": sd.Index.update,
}
POSITIONAL = Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD
VARIADIC = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD


def without_torch():
    entries = {}
    for name in MODULES:
        entries |= of_module(importlib.import_module(name))
    return entries | configs() | commands()


def of_module(module):
    entries = {}
    for name in sorted(module.__all__):
        entries |= of_object(f"{module.__name__}.{name}", getattr(module, name))
    return entries


def of_object(name, value):
    if inspect.isclass(value):
        return of_class(name, value)
    is_function = callable(value) and typing.get_origin(value) is None
    return {name: signature(name, value) if is_function else "attribute"}


def of_class(name, cls):
    entries = {name: "class"}
    for base in cls.__mro__[1:]:
        if base.__name__ in sd.__all__:
            entries[f"{name} is a {base.__name__}"] = "base"
    if made_by_users(cls):
        entries[f"{name}()"] = signature(name, cls)
    if dataclasses.is_dataclass(cls):
        # In the order of the constructor and of `match`, where keyword-only fields take no place.
        in_order = sorted(dataclasses.fields(cls), key=lambda field: field.kw_only)
        fields = [field.name for field in in_order if is_public(field.name)]
        if fields:
            entries[f"{name} fields"] = f"[{', '.join(fields)}]"
    own = [base for base in cls.__mro__ if base.__module__.split(".")[0] == cls.__module__.split(".")[0]]
    members = {member for base in own for member in [*vars(base), *inspect.get_annotations(base)]}
    for member in sorted(filter(is_public, members)):
        value = getattr(cls, member, None)
        entries[f"{name}.{member}"] = signature(f"{name}.{member}", value) if callable(value) else "attribute"
    return entries


def is_public(name):
    return not name.startswith("_") or name in ("__call__", "__len__")


def made_by_users(cls):
    """The other classes come from functions such as `load_index`, and their constructors take private things."""
    needed = [p for p in inspect.signature(cls).parameters.values() if p.default is p.empty]
    return cls is not sd.Index and not inspect.isabstract(cls) and all(is_public(p.name) for p in needed)


def signature(name, function):
    parameters = list(inspect.signature(function).parameters.values())
    if name in FORWARDED and parameters[-1].kind is Parameter.VAR_KEYWORD:
        real = inspect.signature(FORWARDED[name]).parameters.values()
        parameters[-1:] = [p for p in real if p.kind is p.KEYWORD_ONLY]
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters if is_public(p.name)]))


def configs():
    """The bundled names, which the refusal of an unknown one lists."""
    try:
        sharding.load_mesh("unknown")
    except (ValueError, OSError) as error:
        return {f"--config={name}": "bundled" for name in re.findall(r"\b[cgt]pu-[\w-]+", str(error))}
    raise AssertionError("load_mesh took an unknown name")


def commands():
    """Each command's flags. The help gives no default that is unset, false, zero or empty."""
    entries = {}
    for command in re.findall(r"^  (\w+) ", help_text(), re.MULTILINE):
        entries[f"static-dist {command}"] = "command"
        for flag, text in re.findall(r"^  (--\w+)\n((?:   .*\n)*)", help_text(command), re.MULTILINE):
            text, name = " ".join(text.split()), f"static-dist {command} {flag}"
            default = re.search(r"Default: (.*)\.$", text)
            entries[name] = f"default {default[1]}" if default else "flag"
            if choices := re.match(r"<(.*?)>", text):
                entries |= {f"{name}={choice}": "choice" for choice in choices[1].split("|")}
    return entries


def help_text(*command):
    with (
        mock.patch.object(sys, "argv", ["static-dist", *command, "--help"]),
        contextlib.redirect_stdout(io.StringIO()) as output,
        contextlib.suppress(SystemExit),
    ):
        runpy.run_module("static_dist.launch", run_name="__main__")
    return output.getvalue()


def read(path):
    return dict(line.split(": ", 1) for line in path.read_text().splitlines())


def broken(released, present):
    """A line for each released entry that `present` does not keep."""
    return [
        f"{name}: was {old}, is {present.get(name, 'gone')}"
        for name, old in released.items()
        if name not in present or not keeps(old, present[name])
    ]


def keeps(old, new):
    if old[0] == new[0] == "(":
        return takes_the_same_calls(parse(old), parse(new))
    if old[0] == new[0] == "[":
        return new == old or new.startswith(old.removesuffix("]") + ",")
    return new == old


def parse(text):
    """A listed signature's parameters. Defaults stay as text."""
    tree = ast.parse(f"def f{text}: pass")
    arguments = tree.body[0].args
    for defaults in (arguments.defaults, arguments.kw_defaults):
        defaults[:] = [default and ast.Constant(ast.unparse(default)) for default in defaults]
    exec(ast.unparse(tree), scope := {})
    return inspect.signature(scope["f"]).parameters


def takes_the_same_calls(old, new):
    named = [name for name, p in old.items() if p.kind not in VARIADIC]
    added = [p for name, p in new.items() if name not in old and p.kind not in VARIADIC]
    was, now = ([name for name, p in each.items() if p.kind in POSITIONAL] for each in (old, new))
    if [name for name in new if name in named] != named or now[: len(was)] != was:
        return False
    if any(p.default is p.empty for p in added):
        return False
    for name, p in old.items():
        if p.kind in VARIADIC:
            spelled_out = p.kind is p.VAR_KEYWORD and added
            if not spelled_out and all(other.kind is not p.kind for other in new.values()):
                return False
        elif new[name].kind not in (p.kind, p.POSITIONAL_OR_KEYWORD) or p.default not in (
            p.empty,
            new[name].default,
        ):
            return False
    return True


if __name__ == "__main__":
    listed = of_module(importlib.import_module(sys.argv[1])) if sys.argv[1:] else without_torch()
    print("\n".join(f"{name}: {description}" for name, description in listed.items()))
