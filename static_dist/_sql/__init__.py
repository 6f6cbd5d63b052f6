"""What a user's SQL expression means. Builds, subsets, updates and requests all come here, so they cannot disagree.

`_database` connects to DuckDB, reads its syntax trees and runs queries over Arrow columns, whose text is in NFC
(`_unicode`). `_meaning` binds an expression to its columns' types and to its values, and leaves some searches
in lists to `_lists`. `_guard` checks an expression that a stranger may have written.
"""

from static_dist._sql._database import (
    CLOCKS,
    Node,
    Query,
    TooSlowError,
    cast_target,
    clocks_in,
    column_names,
    compares_rows,
    connect,
    connection,
    constant,
    function_name,
    lambda_variables,
    literal,
    makes_rows,
    operands,
    parse,
    plain_name,
    quoted,
    replace,
    set_clock,
    walk,
    whole_columns,
)
from static_dist._sql._guard import Expression, checked, checked_values, of_subset
from static_dist._sql._meaning import (
    ARITHMETIC,
    YEAR_FIRST,
    Value,
    as_number,
    bind,
    is_number,
    is_ordering,
    is_time,
    result_type,
    rows_meeting,
    utc_time,
)
from static_dist._sql._unicode import in_nfc
