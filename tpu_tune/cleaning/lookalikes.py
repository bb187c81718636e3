"""Tells addresses and secrets from the code and the numbers that have their form."""

import functools
import ipaddress
import re

from publicsuffixlist import PublicSuffixList

_REACH = 60
"""Characters on each side of a match that say what it is."""

_PRIVATE_ENDINGS = {"corp", "example", "internal", "invalid", "lan", "local", "localdomain", "test"}
_ATTRIBUTES = {"data", "dot"}
"""Top-level domains that belong to one company, and that every array has."""
_ABOUT_MAIL = re.compile(r"mail|\b(from|to|cc|contact)\b\W{0,2}[:=]", re.I)
_NEVER_MAIL = re.compile(r"self\.|\dx\.")
"""As in x@self.net and logo@2x.png."""

_USUAL_OBJECTS = {
    *("self", "cls", "this", "args", "opts", "options", "flags", "params", "kwargs"),
    *("config", "conf", "cfg", "settings", "os", "process", "env", "request", "req", "form", "var"),
}
_NAME = r"[A-Za-z_]\w*"
_REFERENCE = re.compile(rf"[&*]?({_NAME})((?:(?:\.|->|::){_NAME})*)[:}}]?")
_NAMES_A_SECRET = re.compile(r"passw|passphrase|pwd|secret|token|key|cred|hash", re.I)
_DEFINITION = re.compile(rf"(?<![\w.])({_NAME}) ?(?::?=(?!=)|\[|\.\w+\()|\b(?:as|for|import) ({_NAME})")
_PARAMETERS = re.compile(r"\b(?:def|function|func|fn) \w{0,80}\(([^()]{0,400})")
_TYPE = re.compile(r"(u?int|float|bytes|char|[uif])\d+|Base64\w+")
_PLACEHOLDER = re.compile(r"%(\(\w+\))?s(:%s)?|\*+|\.\.\.")

_NUMBERED = re.compile(
    r"(§|\b(?:(?:sub)?sections?|secs?|chapters?|clauses?|paragraphs?|articles?|appendix|annex|items?|steps?"
    r"|tables?|figures?|fig|equations?|eq|ver|v|releases?|builds?|firmware|oid"
    r"|objectidentifier|rfc ?\d+)|versions?_{0,2})"
    r"""[\s"'.:=(#]{0,12}((\d+\.){1,5}\d+(,? and|,? or|,| to) ){0,3}$""",
    re.I,
)
_ABOUT_NETWORKS = re.compile(
    r"(?<![a-z])(ips?|ipv4|dns|ping|ssh|curl|telnet|inet|nat|vpn|peer|cidr|port|bind|route[rs]?|client)(?![a-z])"
    r"|addr|host|server|network|subnet|gateway|netmask|forwarded|proxy|connect|resolver|firewall|socket|login",
    re.I,
)
_PUBLIC_RESOLVERS = {"1.1.1.1", "8.8.4.4", "8.8.8.8", "9.9.9.9"}
_HIGHEST_CHAPTER, _HIGHEST_SECTION = 19, 60
"""Sections and versions seldom count further, and only 0.1% of all addresses are this low."""


class Surroundings:
    """A text, and the column that it is in. Each method judges a match, whose group `secret` would go."""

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
            return not (root.lower() in _USUAL_OBJECTS or _NAMES_A_SECRET.search(attributes))
        before, _ = _around(found)
        is_unpacked = re.search(r"\w, \w+ = $", before)
        return not is_unpacked

    def is_email(self, found: re.Match[str]) -> bool:
        """In code, `@` also multiplies matrices."""
        name, domain = found["secret"].split("@")
        ending = domain.rpartition(".")[2]
        if _NEVER_MAIL.match(domain):
            return False
        before, after = _around(found)
        is_enclosed = before[-1:] + after[:1] in ("<>", '""', "''")
        if is_enclosed or _ABOUT_MAIL.search(f"{self._column} {before}{domain}"):
            return True
        is_attribute = ending in _ATTRIBUTES or re.search("[a-z][A-Z]", ending)
        is_product = len(name) == 1 and re.search(r"([=*/+-]|return) ?\(?$", before)
        if is_attribute or (is_product and ending not in ("com", "org", "edu")):
            return False
        return ending.lower() in _PRIVATE_ENDINGS or bool(_public_suffixes().publicsuffix(domain))

    def is_ipv4(self, found: re.Match[str]) -> bool:
        """Four small numbers are a section or a version, unless the text is about networks."""
        if not _names_a_machine(found["secret"]):
            return False
        before, after = _around(found)
        first, *rest = (int(part) for part in found["secret"].split("."))
        if before.endswith(("://", "@")) or re.match(r"[:/]\d", after):
            return True
        label = self._column if found["secret"] == self._text else before
        is_labelled = first < 100 and _NUMBERED.search(label)
        if is_labelled or not any(rest):  # The second is as in Chrome/120.0.0.0.
            return False
        if first > _HIGHEST_CHAPTER or max(rest) > _HIGHEST_SECTION:
            return True
        is_heading = not before.strip("#*= \t") and re.match(r"\.?\s+[A-Z][a-z]+\b", after)
        if is_heading and all(rest):
            return False
        is_familiar = first == 10 or found["secret"] in _PUBLIC_RESOLVERS
        nearby = found.string[max(0, found.start() - _REACH) : found.end()] + after
        return is_familiar or bool(_ABOUT_NETWORKS.search(f"{self._column} {nearby}"))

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
    """What is near on its line, before and after."""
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
