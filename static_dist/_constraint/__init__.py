"""What a constraint is: the interface that the search relies on, and constraints made from other ones.

Nothing here knows of tries or grammars.
"""

from static_dist._constraint._interface import (
    Constraint,
    Form,
    Phase,
    Position,
    advance_state,
    check_constraint,
    written,
)
from static_dist._constraint._options import Candidates, Options
from static_dist._constraint._reasoning import ReasoningConstraint, reason_first

__all__ = [
    "Candidates",
    "Constraint",
    "Form",
    "Options",
    "Phase",
    "Position",
    "ReasoningConstraint",
    "advance_state",
    "check_constraint",
    "reason_first",
    "written",
]
