"""The index on the devices.

From the bottom up: `_vntk` is the kernel, which reads one shard of one `Segment`. `DeviceTrie` joins a trie's
segments. `DeviceIndex` is the pytree that a search sees: the built trie, the trie of added items and the requests'
filters. `host_tier/` reads the levels that the devices have no room for. `HostIndex` is what stays on the host, for
looking items up, restricting and updating; `requests/` works out each batch's rules for it. Users hold both sides
as one `IndexConstraint`.
"""

from static_dist._trie._batch_rules import BatchRules, EdgeValues, LoweredBoosts, RuleCapacity, RuleValues
from static_dist._trie._device_index import DeviceIndex
from static_dist._trie._device_trie import DeviceTrie
from static_dist._trie._host_index import HostIndex
from static_dist._trie._index_constraint import IndexConstraint
from static_dist._trie._request_filters import NO_RULE, RequestFilters
from static_dist._trie._segment import LinkKinds, Segment, bitmap_words, boost_words
from static_dist._trie.host_tier._host_segment import HostPart, host_segments
from static_dist._trie.host_tier._rows import HostRows
from static_dist._trie.requests._lookup import ItemRow
from static_dist._trie.requests._prepared import PreparedRules, RuleKinds, check_request_rules
