"""From an automaton over classes of characters to one over their UTF-8 bytes."""

from typing import NamedTuple

import numpy as np

from static_dist.grammar._regular._language import SURROGATES
from static_dist.grammar._regular._states import DEAD, MAX_STATES, distinct_rows, too_large

CODE_POINTS = (
    0x140000  # all that the five lead bytes of a four-byte character can spell, some past Unicode's end
)
_CONTINUATION_BYTES = slice(0x80, 0xC0)


class _Utf8Level(NamedTuple):
    """The nodes that are equally many bytes from a character's end."""

    nodes: np.ndarray  # [nodes, 64]: for each continuation byte, a node of the layer below, or a class
    lead_bytes: slice  # those that begin a character of this many more bytes
    entries: np.ndarray  # the node for each of them


class Utf8Tree:
    """UTF-8 as a tree of 64-way nodes that ends in the characters' classes, with equal nodes shared."""

    def __init__(self, classes: np.ndarray):
        """`classes` [CODE_POINTS] has each character's class, or 0 if it is never allowed."""
        classes[slice(*SURROGATES)] = 0
        self._ascii_classes = classes[:0x80]
        self._other_classes = np.flatnonzero(np.bincount(classes[0x80:]))
        # The characters of two, three and four bytes, each without those that have a shorter encoding.
        by_size = [classes[:stop].copy() for stop in (0x800, 0x10000, CODE_POINTS)]
        for characters, shorter in zip(by_size, (0x80, 0x800, 0x10000), strict=True):
            characters[:shorter] = 0
        self._layers = []
        pending = np.concatenate(by_size)
        for lead, count in ((0xC0, 32), (0xE0, 16), (0xF0, 5)):
            nodes, numbers = distinct_rows(pending.reshape(-1, 64))
            self._layers.append(_Utf8Level(nodes, slice(lead, lead + count), numbers[:count]))
            pending = numbers[count:]

    def over_bytes(self, moves: np.ndarray) -> np.ndarray:
        """From `moves` [states, classes] to [more states, 256]. The new states stand within a character."""
        table = np.zeros((MAX_STATES, 256), np.uint16)
        table[: len(moves), :0x80] = moves[:, self._ascii_classes]
        inner_states = {bytes(2 * 64): DEAD}  # by their moves

        def inner_state(row: np.ndarray) -> int:
            return inner_states.setdefault(row.tobytes(), len(moves) + len(inner_states) - 1)

        first_with_moves: dict[bytes, int] = {}
        for state, targets in enumerate(moves):
            twin = first_with_moves.setdefault(targets[self._other_classes].tobytes(), state)
            if twin != state:
                table[state, 0xC0:] = table[twin, 0xC0:]
                continue
            for layer in self._layers:
                rows = targets[layer.nodes]
                targets = np.array([inner_state(row) for row in rows], np.uint16)
                if len(moves) + len(inner_states) > MAX_STATES:
                    raise too_large()
                table[targets, _CONTINUATION_BYTES] = rows
                table[state, layer.lead_bytes] = targets[layer.entries]
        return table[: len(moves) + len(inner_states) - 1]
