"""All that an expression may contain, by the names in DuckDB's syntax tree.

Nothing here reads a file, a setting, the clock or a random number, and nothing makes a text or a list much longer
than its arguments. That is why `concat`, `repeat`, `replace` and `range` are missing.
"""

import re


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


NODE_TYPES = _names("""
    COLUMN_REF VALUE_CONSTANT VALUE_PARAMETER FUNCTION CASE_EXPR OPERATOR_CAST ARRAY_EXTRACT
    CONJUNCTION_AND CONJUNCTION_OR OPERATOR_NOT OPERATOR_IS_NULL OPERATOR_IS_NOT_NULL OPERATOR_COALESCE
    COMPARE_EQUAL COMPARE_NOTEQUAL COMPARE_LESSTHAN COMPARE_GREATERTHAN COMPARE_LESSTHANOREQUALTO
    COMPARE_GREATERTHANOREQUALTO COMPARE_DISTINCT_FROM COMPARE_NOT_DISTINCT_FROM COMPARE_IN COMPARE_NOT_IN
    COMPARE_BETWEEN COMPARE_NOT_BETWEEN
""")

# The second argument of these is a pattern. The operators are LIKE and ILIKE, and their negations.
LIKE_FUNCTIONS = _names("~~ !~~ ~~* !~~*")
PATTERN_FUNCTIONS = LIKE_FUNCTIONS | _names("regexp_matches regexp_full_match")

# Only these take a list in brackets, or one from `values`. Others might copy it for every item.
LIST_FUNCTIONS = _names("contains list_contains list_has_any list_has_all list_position list_extract")
LIST_OPERATORS = _names("ARRAY_EXTRACT COMPARE_EQUAL COMPARE_NOTEQUAL")

FUNCTIONS = (
    PATTERN_FUNCTIONS
    | LIST_FUNCTIONS
    | _names("""
        + - * / // % ** ^ & | if ifnull nullif least greatest
        abs sign round trunc floor ceil sqrt pow power exp ln log log2 log10 tanh isfinite isinf isnan
        sin cos tan asin acos atan atan2 radians degrees pi
        lower upper trim length len starts_with ends_with list_value
        year quarter month week day dayofweek hour minute epoch date_part date_diff date_trunc
        to_years to_months to_weeks to_days to_hours to_minutes to_seconds
    """)
)

CAST_TYPES = re.compile(
    r"bool(ean)?|u?(tiny|small|big)?int(eger)?|float|real|double|decimal|numeric|varchar|text"
    r"|date|timestamp(tz| with time zone)?|interval",
    re.IGNORECASE,
)

CLOCKS = _names("""
    now today age current_date current_time current_timestamp localtime localtimestamp current_localtime
    current_localtimestamp get_current_time get_current_timestamp transaction_timestamp
""")
