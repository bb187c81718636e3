"""Writes a spreadsheet's numbers and dates as their formats show them, in English."""

import datetime
import decimal
import functools
import re

Value = int | float | datetime.date | datetime.time | datetime.timedelta

_TOKEN = re.compile(
    r'"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|y+|m+|d+|h+|s+|[0#?,]*\.?[0#?]+(?:e[+-]0+)?,*|.', re.IGNORECASE
)
_DIGITS = re.compile(r"([0#?,]*)(?:\.([0#?]+))?(?:(e)([+-])(0+))?(?<=[0#?])", re.IGNORECASE)
_BY_COUNTRY = re.compile(r"mm-dd-yy$|m/d/yy h:mm$|\[\$-(F800|F400|x-sys\w+)\]", re.IGNORECASE)
"""Formats that each computer shows in its own country's way."""
_OTHER_LANGUAGE = re.compile(r"\[\$-(?![0-9A-F]*09\]|en)", re.IGNORECASE)
_MONTHS = ("January February March April May June July August September October November December").split()  # noqa: SIM905
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_DAY_ZERO = datetime.datetime(1899, 12, 30)
_ROUNDING = decimal.Context(prec=400, rounding=decimal.ROUND_HALF_UP)


class UnknownCellFormat(Exception):
    """A format that is not implemented, such as a fraction, a telephone number, or one with conditions."""


def shown(value: Value, code: str) -> str:
    """The text of `value` under the number format `code`, such as '#,##0.00' or 'd-mmm-yy'."""
    if isinstance(value, int | float):
        return _number(value, code)
    return _date_or_time(value, code)


@functools.lru_cache(maxsize=256)
def _sections(code: str) -> list[list[str]]:
    """The tokens for positive numbers, for negative ones and for zero, as far as `code` has them."""
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(code):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return sections


def _literal(token: str) -> str:
    """The text of a token that stands for no digit. Padding and colours have none."""
    if token[0] in "_*" or re.fullmatch(r"\[[a-z]{3,}\d*\]", token, re.IGNORECASE):
        return ""
    if token[0] == '"':
        return token[1:-1]
    if token[0] == "\\":
        return token[1:]
    if token.startswith("[$"):  # A currency's sign, and its country.
        return token[2:-1].partition("-")[0]
    if len(token) > 1 or (token.isascii() and token.isalnum()) or token in "#?":
        raise UnknownCellFormat
    return token


def _number(value: float, code: str) -> str:
    sections = _sections(code)
    if value < 0 and len(sections) > 1 and "@" not in sections[1]:
        tokens, sign = sections[1], ""
    elif value == 0 and len(sections) > 2:
        tokens, sign = sections[2], ""
    elif value < 0:
        tokens, sign = sections[0], "-"
    else:
        tokens, sign = sections[0], ""
    number = decimal.Decimal(f"{abs(value):.15g}")  # A spreadsheet shows 15 digits at most.
    number = number.scaleb(2 * tokens.count("%"))
    if sum(1 for token in tokens if _DIGITS.fullmatch(token)) > 1:
        raise UnknownCellFormat
    return sign + "".join(_piece_of_number(token, number) for token in tokens).strip()


def _piece_of_number(token: str, number: decimal.Decimal) -> str:
    if token.lower() in ("general", "@"):
        return f"{number.normalize():f}"
    found = _DIGITS.fullmatch(token)
    if not found:
        return _literal(token)
    whole, fraction, letter, plus, exponent = found.groups("")
    if not letter:
        return _fixed(number, whole, fraction)
    if whole != "0" or plus != "+":
        raise UnknownCellFormat
    rounded = decimal.Context(prec=len(fraction) + 1, rounding=decimal.ROUND_HALF_UP).plus(number)
    power = rounded.adjusted() if rounded else 0
    return f"{_fixed(rounded.scaleb(-power), whole, fraction)}{letter}{power:+0{len(exponent) + 1}}"


def _fixed(number: decimal.Decimal, whole: str, fraction: str) -> str:
    """In a format, 0 stands for a digit that is always shown, and # or ? for one that is shown if needed."""
    rounded = number.quantize(decimal.Decimal(1).scaleb(-len(fraction)), context=_ROUNDING)
    before, _, after = format(rounded, ",f" if "," in whole else "f").partition(".")
    before = before.lstrip("0").zfill(whole.count("0"))
    after = after.rstrip("0").ljust(fraction.count("0"), "0")
    return f"{before}.{after}" if fraction else before


def _date_or_time(value: datetime.date | datetime.time | datetime.timedelta, code: str) -> str:
    moment = _as_datetime(value)
    if _BY_COUNTRY.match(code) or code.lower() == "general":
        return str(moment.date() if code == "mm-dd-yy" else value).removesuffix(" 00:00:00")
    tokens = _sections(code)[0]
    if _OTHER_LANGUAGE.search(code) and any(token.lower().startswith(("mmm", "ddd")) for token in tokens):
        raise UnknownCellFormat
    fields = _fields(moment, is_12_hour="am/pm" in code.lower())
    names = [token.lower() for token in tokens]
    places = [number for number, name in enumerate(names) if name in fields]
    # `m` is the month, except after hours or before seconds.
    for before, here, after in zip([None, *places], places, [*places[1:], None], strict=False):
        follows_hours = before is not None and "h" in names[before]
        precedes_seconds = after is not None and "s" in names[after]
        if names[here] in ("m", "mm") and (follows_hours or precedes_seconds):
            names[here] = f"{names[here]} as minutes"
    pieces = (fields.get(name) or _literal(token) for name, token in zip(names, tokens, strict=True))
    return "".join(pieces).strip()


def _as_datetime(value: datetime.date | datetime.time | datetime.timedelta) -> datetime.datetime:
    """`value` as a datetime, rounded to the second."""
    if isinstance(value, datetime.timedelta):
        moment = _DAY_ZERO + value
    elif isinstance(value, datetime.time):
        moment = datetime.datetime.combine(_DAY_ZERO, value)
    elif isinstance(value, datetime.datetime):
        moment = value
    else:
        moment = datetime.datetime.combine(value, datetime.time())
    return (moment + datetime.timedelta(seconds=0.5)).replace(microsecond=0)


def _fields(moment: datetime.datetime, is_12_hour: bool) -> dict[str, str]:
    """The text for each token of a date format."""
    hour = (moment.hour - 1) % 12 + 1 if is_12_hour else moment.hour
    hours = (moment - _DAY_ZERO) // datetime.timedelta(hours=1)
    month, day = _MONTHS[moment.month - 1], _DAYS[moment.weekday()]
    fields = {"yy": f"{moment:%y}", "yyyy": str(moment.year), "am/pm": "AM" if moment.hour < 12 else "PM"}
    fields |= {"mmm": month[:3], "mmmm": month, "ddd": day[:3], "dddd": day}
    fields |= {"[h]": str(hours), "[hh]": f"{hours:02}"}
    fields |= {"m as minutes": str(moment.minute), "mm as minutes": f"{moment:%M}"}
    for letter, number in (("m", moment.month), ("d", moment.day), ("h", hour), ("s", moment.second)):
        fields |= {letter: str(number), letter * 2: f"{number:02}"}
    return fields
