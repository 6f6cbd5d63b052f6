"""Several items in one output.

`_distinct` walks an index again and again, and never to an item that the beam has had. `_list` puts a separator
between those walks. `static_dist.grammar` puts JSON there.
"""

from static_dist._lists._distinct import DistinctIds, IdsSoFar, ManyItems, NamedId, WrittenId, check_catalog
from static_dist._lists._list import MAX_ITEMS, ListConstraint, list_length, list_of
