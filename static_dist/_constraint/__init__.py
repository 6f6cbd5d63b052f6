"""What a constraint is, and constraints that are made from other ones. Nothing here knows of tries or grammars.

Users implement `Constraint`. The search works with `PackedConstraint`, which the built-in constraints extend, and
`check_constraint` turns the one into the other.
"""

from static_dist._constraint._adapter import check_constraint
from static_dist._constraint._callback import ask_host
from static_dist._constraint._interface import Constraint, Position, State, beam_shape, choose_state
from static_dist._constraint._intersection import intersect
from static_dist._constraint._packed import (
    Candidates,
    HostChoice,
    Options,
    PackedConstraint,
    Phase,
    Shortcut,
    Sizes,
    Tails,
    advance_state,
    first_option,
    levels_at,
    packed_masks,
    written,
)
from static_dist._constraint._reasoning import ReasoningConstraint, in_model_tokens, reason_first
