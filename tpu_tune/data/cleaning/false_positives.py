"""Tells real addresses and secrets from the code and version numbers that look like them.

A leak is worse than a false positive, so a match is kept only where its context shows it to be harmless.
"""

import functools
import ipaddress
import re

from publicsuffixlist import PublicSuffixList

_REACH = 60
"""How many characters on each side of a match are its context."""

_MAIL_ENDINGS = {"com", "edu", "gov", "org"}
_PRIVATE_ENDINGS = {"corp", "example", "internal", "invalid", "lan", "local", "localdomain", "test"}
_ATTRIBUTES = {"bias", "data", "dot", "grad", "kernel", "matrix", "shape", "value", "weight", "weights"}
"""Attributes of arrays and layers. Any that is also a top-level domain belongs to a single company."""
_ARRAY = re.compile(
    r"([a-z]|(in|out)puts?|out|feat(ure)?s?|hidden|states?|emb(ed(ding)?)?s?|logits|scores|probs|attn"
    r"|query|queries|keys?|values?|weights?|vec(tor)?s?|mat(rix)?)\d?",
    re.I,
)
_LAYER = re.compile(
    r"([a-z]|model|module|net|layer|linear|dense|proj|head|attn|mlp|fc|encoder|decoder|params)\d?", re.I
)
_IN_EXPRESSION = re.compile(r"([=*/+-]|return) ?\(?$")
_ABOUT_MAIL = re.compile(r"mail|\b(from|to|cc|contact)\b\W{0,2}[:=]", re.I)
_NEVER_MAIL = re.compile(r"self\.|\dx\.")
"""As in x@self.net and logo@2x.png."""

_USUAL_OBJECTS = {
    *("self", "cls", "this", "args", "opts", "options", "flags", "params", "kwargs"),
    *("config", "conf", "cfg", "settings", "os", "process", "env", "request", "req", "form", "var"),
    *("user", "account", "profile", "data", "body", "payload", "credentials", "creds", "db", "obj"),
}
_NAME = r"[A-Za-z_]\w*"
_REFERENCE = re.compile(rf"[&*]?({_NAME})((?:(?:\.|->|::){_NAME})*)[:}}]?")
_NAMES_A_SECRET = re.compile(r"passw|passphrase|pw|secret|token|key|cred|hash", re.I)
_DEFINITION = re.compile(
    rf"(?<![\w.])({_NAME}) ?(?::?=(?!=)|\[|\.\w+\()"
    rf"|\bfor ({_NAME}) in |\) as ({_NAME}):|^import (?:[\w.]+ as )?({_NAME})",
    re.M,
)
_PARAMETERS = re.compile(r"\b(?:def|function|func|fn) \w{0,80}\(([^()]{0,400})")
_TYPE = re.compile(r"(u?int|float|bytes|char|[uif])(8|16|32|64|128|256)|Base64[A-Z][A-Za-z]+")
_PLACEHOLDER = re.compile(r"%(\(\w+\))?s(:%s)?|\*+|\.\.\.")

_UP_TO_NUMBER = r"""[\s"'.:=(#]{0,12}((\d+\.){1,5}\d+(,? and|,? or|,| to) ){0,3}$"""
_ALWAYS_NUMBERED = re.compile(
    r"(§|\b((sub)?sections?|chapters?|clauses?|paragraphs?|appendix|annex|firmware|oid|objectidentifier)"
    r"|versions?_{0,2})" + _UP_TO_NUMBER,
    re.I,
)
_OFTEN_NUMBERED = re.compile(
    r"\b(secs?|articles?|items?|steps?|tables?|figures?|fig|equations?|eq|ver|v|releases?|builds?|rfc ?\d+)"
    + _UP_TO_NUMBER,
    re.I,
)
_REFERS_TO_NEXT = re.compile(
    r"((^|[.,;(] ?)(see( also)?|cf|refer to)"
    r"|\b(as|described|defined|specified|explained|added|removed|introduced|fixed|broke) in)" + _UP_TO_NUMBER,
    re.I,
)
_REFERS_TO_LAST = re.compile(r" (explains|describes|defines|specifies)\b")
_NAMES_ADDRESSES = re.compile(r"(?<![a-z])(ips?|ipv4|dns|peer|client)(?![a-z])|addr|host|server", re.I)
_PUBLIC_RESOLVERS = {"1.1.1.1", "8.8.4.4", "8.8.8.8", "9.9.9.9"}
_HIGHEST_SECTION = 20
"""Sections seldom count further, and only 1 address in 20,000 has four numbers this low."""


class MatchContext:
    """A text and its column's name. Each method says whether to redact the group `secret` of a match."""

    def __init__(self, text: str, column: str) -> None:
        self._text, self._column = text, column

    def holds_a_key(self, found: re.Match[str]) -> bool:
        """Code that reads keys has the two markers with only quotes between."""
        return any(map(str.isalnum, found["secret"].split("-----")[2]))

    def is_quoted_secret(self, found: re.Match[str]) -> bool:
        return not _PLACEHOLDER.fullmatch(found["secret"])

    def is_bare_secret(self, found: re.Match[str]) -> bool:
        """Without quotes, it may be prose, a link, a type or a variable."""
        value = found["secret"]
        if not any(map(str.isdigit, value)) or "://" in value or _TYPE.fullmatch(value):
            return False
        reference = _REFERENCE.fullmatch(value)
        if not reference:
            return True
        root, attributes = reference.groups()
        if root in self._variables:
            return False
        if attributes:
            return not (root.lower() in _USUAL_OBJECTS and _NAMES_A_SECRET.search(attributes))
        before, _ = _around(found)
        is_unpacked = re.search(r"\w, \w+ = $", before)
        return not is_unpacked

    def is_email(self, found: re.Match[str]) -> bool:
        """In code, `@` also multiplies matrices."""
        name, domain = found["secret"].split("@")
        root, *_, ending = domain.split(".")
        if ending.lower() in _MAIL_ENDINGS:
            return True
        if _NEVER_MAIL.match(domain):
            return False
        before, after = _around(found)
        is_enclosed = before[-1:] + after[:1] in ("<>", '""', "''")
        if is_enclosed or _ABOUT_MAIL.search(f"{self._column} {before}{domain}"):
            return True
        if ending in _ATTRIBUTES:
            return False
        is_array = name in self._variables or _ARRAY.fullmatch(name)
        is_layer = root in self._variables or _LAYER.fullmatch(root)
        if ending.lower() in _PRIVATE_ENDINGS or _public_suffixes().publicsuffix(domain):
            return not (is_array and is_layer and _IN_EXPRESSION.search(before))
        return not (is_array or is_layer)

    def is_ipv4(self, found: re.Match[str]) -> bool:
        """Sections and versions have four numbers too."""
        address = found["secret"]
        if not _names_a_machine(address):
            return False
        before, after = _around(found)
        first, *rest = (int(part) for part in address.split("."))
        if before.endswith(("://", "@")) or re.match(r"[:/]\d", after):
            return True
        label = self._column if address == self._text else before
        is_labelled = first < 100 and _ALWAYS_NUMBERED.search(label)
        if is_labelled or not any(rest):  # The second is as in Chrome/120.0.0.0.
            return False

        # The remaining signs are weaker, and count only for numbers that few addresses have.
        is_familiar = address in _PUBLIC_RESOLVERS or (first == 10 and not all(rest))
        if max(first, *rest) > _HIGHEST_SECTION or is_familiar or _NAMES_ADDRESSES.search(self._column):
            return True
        is_heading = all(rest) and not before.strip("#*= \t") and re.match(r"\.?\s+[A-Z][a-z]+\b", after)
        is_referred_to = first != 10 and (_REFERS_TO_NEXT.search(before) or _REFERS_TO_LAST.match(after))
        return not (is_heading or is_referred_to or _OFTEN_NUMBERED.search(label))

    def is_ipv6(self, found: re.Match[str]) -> bool:
        before, _ = _around(found)
        is_slice = re.fullmatch(r"\d+::\d*", found["secret"]) and re.search(r"[\w\])]\[([^\]]*, ?)?$", before)
        return not is_slice and _names_a_machine(found["secret"])

    @functools.cached_property
    def _variables(self) -> set[str]:
        """The names that the text assigns to, imports, takes as parameters or calls a method of."""
        names = {name for found in _DEFINITION.findall(self._text) for name in found}
        parameters = re.sub(r"=[^,]*", "", ",".join(_PARAMETERS.findall(self._text)))
        return names | set(re.findall(_NAME, parameters))


def _around(found: re.Match[str]) -> tuple[str, str]:
    """The text before and after a match, on its line."""
    start, end = found.span("secret")
    before, after = found.string[max(0, start - _REACH) : start], found.string[end : end + _REACH]
    return before.rpartition("\n")[2], after.partition("\n")[0]


def _names_a_machine(text: str) -> bool:
    """Code needs its loopback and wildcard addresses, and its netmasks."""
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return False
    return not (address.is_loopback or address.is_unspecified or address.is_reserved)


@functools.cache
def _public_suffixes() -> PublicSuffixList:
    return PublicSuffixList(accept_unknown=False, only_icann=True)
