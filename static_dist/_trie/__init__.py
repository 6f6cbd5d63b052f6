"""The index on the devices.

`_vntk` is the kernel that reads one shard. `IndexConstraint` puts it behind the `Constraint` interface, with
each request's filters and the pending additions.
"""

from static_dist._trie._device_trie import DeviceTrie, Filter
from static_dist._trie._index_constraint import Host, IndexConstraint
from static_dist._trie._restriction import check_exclude, check_request_rules
from static_dist._trie._vntk import Reach, Segment, plane_words

__all__ = [
    "DeviceTrie",
    "Filter",
    "Host",
    "IndexConstraint",
    "Reach",
    "Segment",
    "check_exclude",
    "check_request_rules",
    "plane_words",
]
