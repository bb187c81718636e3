"""Replaces e-mail addresses, IP addresses, keys and passwords. docs/cleaning.md says what it misses.

Every repeat in these patterns is bounded or cannot restart, so they take linear time.
"""

import collections
import ipaddress
import itertools
import re
from typing import Any

_QUOTED = r"""["']?\s{0,4}(?:=|:|:=|=>)\s{0,4}["'](?P<secret>[^"'\s<{$+,][^"'\s]{%d,256})["']"""
_BARE = r"""(?: ?= ?|: )(?P<secret>(?=\S{0,256}\d)[^\s"'<{$()\[\],;\\][^\s"'()\[\],;\\]{%d,256}+)(?![(\[])"""
_KEY_NAME = r"(?i:api[_-]?key|secret(?:[_-]?access)?(?:[_-]?key)?|(?:access|auth|api)[_-]?token)"
_PASSWORD_NAME = r"(?i:passw(?:or)?d|passphrase)"
_KNOWN_KEYS = (
    r"(?:AKIA|ASIA)[0-9A-Z]{16}",
    r"AIza[\w-]{35}",
    r"(?:gh[pousr]|github_pat|[rs]k_live)_\w{20,256}",
    r"hf_[A-Za-z0-9]{30,64}",
    r"(?:sk|glpat|xox[abprs])-(?=[\w-]{0,64}\d)[\w-]{20,256}",
    r"eyJ[\w-]{8,512}\.eyJ[\w-]{8,4096}\.[\w-]{8,1024}",
)
# A kind, lower-case text without which the pattern cannot match, and the pattern.
_RULES = [
    (kind, hints, re.compile(pattern, re.ASCII))
    for kind, hints, pattern in (
        (
            "KEY",
            ("private key",),
            r"(?P<secret>-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,6}-----(?:[^-]|-(?!----)){0,16384}+"
            r"-----END [A-Z ]{0,40}-----)",
        ),
        (
            "KEY",
            ("akia", "asia", "aiza", "_", "sk-", "glpat-", "xox", "eyj"),
            rf"(?<![\w-])(?P<secret>{'|'.join(_KNOWN_KEYS)})(?![\w-])",
        ),
        ("KEY", ("key", "secret", "token"), _KEY_NAME + _QUOTED % 7),
        ("KEY", ("key", "secret", "token"), _KEY_NAME + _BARE % 11),
        ("PASSWORD", ("passw", "passphrase"), _PASSWORD_NAME + _QUOTED % 2),
        ("PASSWORD", ("passw", "passphrase"), _PASSWORD_NAME + _BARE % 3),
        ("PASSWORD", ("://",), r"://[^\s:/@]{1,64}:(?P<secret>[^\s/@<{$][^\s/@]{0,128})@"),
        (
            "EMAIL",
            ("@",),
            r"(?:(?<![\w.+\\-])|(?<=\\[nrt]))(?!git@)(?P<secret>\w[\w.+-]{0,63}@(?!self\.|[23]x\.)"
            r"(?:[A-Za-z0-9-]{1,63}\.){1,8}[A-Za-z]{2,24})(?![\w(-])",
        ),
        (
            "IP_ADDRESS",
            (".",),
            r"(?<![\w.-])(?<![=><~]=)(?<![Vv]ersion..)(?P<secret>(?:\d{1,3}\.){3}\d{1,3})(?!\.?\w)",
        ),
        ("IP_ADDRESS", (":",), r"(?<![\w:])(?P<secret>[0-9a-fA-F]{4}(?::[0-9a-fA-F]{0,4}){2,7})(?![\w:])"),
    )
]


def redacted(value: Any, counts: collections.Counter[str]) -> Any:
    """`value` with every text in it redacted. Adds to `counts` for each kind."""
    if isinstance(value, dict):
        return {key: _under(key, inner, counts) for key, inner in value.items()}
    if isinstance(value, list):
        return [redacted(inner, counts) for inner in value]
    if not isinstance(value, str):
        return value
    lower = value.lower()
    for kind, hints, pattern in _RULES:
        if any(hint in lower for hint in hints):
            spans = [f.span("secret") for f in pattern.finditer(value) if _is_secret(kind, f["secret"])]
            edges = [0, *itertools.chain(*spans), len(value)]
            value = f"<{kind}>".join(value[a:b] for a, b in zip(edges[::2], edges[1::2], strict=True))
            counts.update([kind] * len(spans))
    return value


def _under(name: str, value: Any, counts: collections.Counter[str]) -> Any:
    for kind, pattern in (("KEY", _KEY_NAME), ("PASSWORD", _PASSWORD_NAME)):
        if isinstance(value, str) and value and re.search(f"{pattern}$", name):
            counts[kind] += 1
            return f"<{kind}>"
    return redacted(value, counts)


def _is_secret(kind: str, text: str) -> bool:
    """Code needs its loopback and wildcard addresses, and its netmasks."""
    if kind != "IP_ADDRESS":
        return True
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return False
    return not (address.is_loopback or address.is_unspecified or address.is_reserved)
