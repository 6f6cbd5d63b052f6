"""The index on the devices.

From the bottom up: `_vntk` is the kernel, which reads one shard of one `Segment`. `DeviceTrie` joins a trie's
segments. `DeviceIndex` is the pytree that a search sees: the built trie, the trie of added items and the requests'
filters. `host_tier/` reads the levels that the devices have no room for, and `_host_choice` asks about deferred
filters. `HostIndex` is what stays on the host, for
looking items up, restricting and updating. Users hold both sides as one `IndexConstraint`.
"""

from static_dist._trie._device_index import DeviceIndex
from static_dist._trie._device_trie import DeviceTrie
from static_dist._trie._host_choice import DeferredFilters
from static_dist._trie._index_constraint import HostIndex, IndexConstraint
from static_dist._trie._other_ids import OtherIds
from static_dist._trie._request_filters import NO_RULE, LoweredEdges, RequestFilters
from static_dist._trie._segment import LinkKinds, Segment, bitmap_words, boost_words
from static_dist._trie.host_tier._host_segment import HostPart, host_segments
from static_dist._trie.host_tier._rows import HostRows
