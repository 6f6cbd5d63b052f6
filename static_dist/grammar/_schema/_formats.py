"""Patterns for the values of `format` that the device enforces."""

HEX = "[0-9a-fA-F]"
FRACTION = r"(\.[0-9]+)?"

_MULTIPLE_OF_FOUR = "(0[48]|[2468][048]|[13579][26])"
_LEAP_YEAR = f"([0-9]{{2}}{_MULTIPLE_OF_FOUR}|{_MULTIPLE_OF_FOUR}00)"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = f"({_YEAR}-({_DAY})|{_LEAP_YEAR}-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = f"{_CLOCK}:[0-5][0-9]{FRACTION}(Z|[+-]{_CLOCK})"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"

FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": f"{HEX}{{8}}(-{HEX}{{4}}){{3}}-{HEX}{{12}}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
}

# For the host. These replace llguidance's own, which allow 29 February in any year and a 61st second in any minute.
_TIME_OR_LEAP_SECOND = f"({_TIME}|23:59:60{FRACTION}(Z|[+-]00:00))"
CALENDAR_PATTERNS = {
    "date": f"^{_DATE}$",
    "time": f"(?i)^{_TIME_OR_LEAP_SECOND}$",
    "date-time": f"(?i)^{_DATE}T{_TIME_OR_LEAP_SECOND}$",
}
