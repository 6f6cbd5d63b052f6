"""What a user's SQL expression means. Builds, subsets, updates and requests all come here, so they cannot disagree.

`_database` connects to DuckDB, and `_tree` reads its syntax trees. `_meaning` binds an expression to its columns' types
and to its values (`_constants`), and `_evaluate` runs it over Arrow columns, whose text is in NFC (`_unicode`).
`_guard` checks an expression that a stranger may have written.
"""

from static_dist._sql._constants import YEAR_FIRST, Value, as_number, checked_values, utc_time
from static_dist._sql._database import TooSlowError, connect, literal, quoted
from static_dist._sql._evaluate import conditions, numbers, rows_meeting
from static_dist._sql._guard import Expression, checked, refuse_clock
from static_dist._sql._meaning import ARITHMETIC, bind, is_number, is_ordering, is_time, result_type
from static_dist._sql._tree import (
    Node,
    cast_target,
    column_names,
    compares_rows,
    constant,
    function_name,
    lambda_variables,
    makes_rows,
    operands,
    parse,
    plain_name,
    replace,
    walk,
)
from static_dist._sql._unicode import in_nfc
