"""The `format` values that are enforced, each as a pattern for the whole string."""

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"((?!0000)\d{{4}}-{_DAY}|{_LEAP_YEAR}-02-29)"
_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(\.\d{{1,12}})?([Zz]|[+-]{_MINUTE})"
_SPAN = r"T(?=\d)(\d+H)?(\d+M)?(\d+S)?"
_LABEL = r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_BYTE}(\.{_BYTE}){{3}}"
_HEX = "[0-9a-fA-F]"
_GROUP = _HEX + "{1,4}"


def _groups(most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{0,{most - 1}}})?" if most else ""


def _uri_text(also: str) -> str:
    return rf"([\w.~!$&'()*+,;={also}-]|%{_HEX}{_HEX})*"


_IPV6 = "|".join(
    [
        f"({_GROUP}:){{6}}({_GROUP}:{_GROUP}|{_IPV4})",
        *(f"{_groups(before)}::{_groups(7 - before)}" for before in range(8)),
        *(f"{_groups(before)}::({_GROUP}:){{0,{5 - before}}}{_IPV4}" for before in range(6)),
    ]
)
_SCHEME = "[a-zA-Z][a-zA-Z0-9+.-]*:"
_HOST = rf"//({_uri_text(':')}@)?(\[({_IPV6})\]|{_uri_text('')})(:\d*)?"
_PLACE = rf"({_HOST}([/?]{_uri_text(':@/?')})?|(?!//){_uri_text(':@/?')})(#{_uri_text(':@/?')})?"

FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": rf"P(?=.)((\d+Y)?(\d+M)?(\d+D)?({_SPAN})?|\d+W)",
    "email": rf"{_ATOM}(\.{_ATOM})*@[a-zA-Z0-9]+((-+|\.)[a-zA-Z0-9]+)*\.[a-zA-Z][a-zA-Z0-9-]*[a-zA-Z0-9]",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": _SCHEME + _PLACE,
    "uri-reference": f"({_SCHEME}|(?![^/?#]*:)){_PLACE}",
    "json-pointer": r"(/([^/~]|~[01])*)*",
}
LONGEST = {"hostname": 253}
