"""A request's rules on the host. A rule gives each item a value, and an edge holds the largest value below it.

`_rule` checks a `Rule`. `_evaluator` prepares it, through the one cache, from the items' and edges' `_values` and from
what its `_exclusions` change. The `_prepared` rules go to the devices, and say which items a search has found.
`_patches` carries cached values over an update, and `_shares` divides a pass over the items among processes.
On a large catalog, `_deferring` spares a new filter that pass over every item: its search reads a few, in `_descent`.
For a list, `_used` says what the items that a beam has written leave of their other IDs.
"""

from static_dist._rules._deferring import Deferrer
from static_dist._rules._descent import Descent
from static_dist._rules._evaluator import CacheCounters, RuleEvaluator
from static_dist._rules._exclusions import ChangedEdges, closed_tables, lowered_tables
from static_dist._rules._prepared import (
    ItemRow,
    PreparedRules,
    RuleCapacity,
    RuleKinds,
    allowed_rows,
    fields_of,
)
from static_dist._rules._rule import MAX_ALLOW, Rule, checked_batch, exclusion_limit, numbered
from static_dist._rules._used import UsedItems
from static_dist._rules._values import TrieValues
