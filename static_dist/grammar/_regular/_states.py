"""What all the automata share: the numbers of three states, and a limit on how many there are."""

import numpy as np

from static_dist.grammar._regular._language import HostOnlyError

DEAD = 0
FINISHED = 1  # after the end token
ROOT = 2
MAX_STATES = 2**14


def too_large() -> HostOnlyError:
    return HostOnlyError("its automaton is too large for the device")


def distinct_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows, after one of zeros, and each row's number among them."""
    found = {np.zeros_like(rows[0]).tobytes(): 0}
    numbers = np.array([found.setdefault(row.tobytes(), len(found)) for row in rows], np.int32)
    return np.frombuffer(b"".join(found), rows.dtype).reshape(len(found), -1), numbers
