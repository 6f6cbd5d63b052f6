"""Holds the present code to the names, signatures and flags of each release."""

import dataclasses
import importlib
from pathlib import Path

import pytest

from tests.released import surface

RELEASES = sorted(folder for folder in Path(__file__).parent.glob("[0-9]*"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


@each_release
def test_the_surface_is_kept(release):
    assert surface.broken(surface.read(release / "surface.txt"), surface.without_torch()) == []


@pytest.mark.torch
@each_release
def test_the_surface_that_needs_torch_is_kept(release):
    pytest.importorskip("torch")
    present = surface.of_module(importlib.import_module("static_dist.hf"))
    assert surface.broken(surface.read(release / "surface-torch.txt"), present) == []


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("(a, b=1)", "(a, b=1)"),
        ("(a, b=1)", "(a, b=1, c=2, *, d=3)"),
        ("(a, *, b=1)", "(a, *, c=2, b=1)"),
        ("(a, *, b=1)", "(a, b=1)"),
        ("(a)", "(a=1)"),
        ("(a, **options)", "(a, *, b=1)"),
        ("[a, b]", "[a, b, c]"),
    ],
)
def test_an_addition_passes(old, new):
    assert surface.broken({"f": old}, {"f": new, "g": "()"}) == []


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("(a, b)", "(a)"),
        ("(a, b)", "(a, c)"),
        ("(a, b)", "(b, a)"),
        ("(*, a, b)", "(*, b, a)"),
        ("(a, b=1)", "(a, c=2, b=1)"),
        ("(a, b=1)", "(a, b=2)"),
        ("(a, b=None)", "(a, b)"),
        ("(a, b=1)", "(a, *, b=1)"),
        ("(a)", "(a, /)"),
        ("(a)", "(a, *, b)"),
        ("(a, *, b=1)", "(a, **options)"),
        ("(a, **options)", "(a)"),
        ("(self)", "attribute"),
        ("[a, b]", "[b, a]"),
        ("[a, b]", "[a, bc]"),
        ("default 20", "default 21"),
        ("flag", "default True"),
    ],
)
def test_a_change_fails(old, new):
    assert surface.broken({"f": old}, {"f": new}) == [f"f: was {old}, is {new}"]


def test_a_removal_fails():
    assert surface.broken({"f": "()"}, {"g": "()"}) == ["f: was (), is gone"]


def test_a_new_field_must_come_last_and_have_a_default():
    def record(*fields):
        return surface.of_class("Record", dataclasses.make_dataclass("Record", fields))

    assert not surface.broken(record("a", "b"), record("a", "b", ("c", int, 0)))
    assert surface.broken(record("a", "b"), record("a", "b", "c"))
    assert surface.broken(record("a", "b"), record("b", "a"))
