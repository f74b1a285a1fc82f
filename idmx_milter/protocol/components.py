"""The parts of an HTTP request that a signature can cover (RFC 9421 §2)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, quote

import http_sf


@dataclass(frozen=True, slots=True)
class RequestHead:
    method: str
    authority: str  # lower case, with the port unless that is 443
    path: str
    fields: Mapping[str, Sequence[str]]  # by lower-case name; values decoded as Latin-1
    query: str = ""

    def field(self, name: str) -> str:
        """The lines of one field, combined (§2.1); empty if it is absent."""
        return ", ".join(line.strip(" \t") for line in self.fields.get(name, ()))


def component_value(request: RequestHead, name: str, parameters: Mapping[str, Any]) -> str:
    """Raises ValueError if the request has no such component."""
    if name == "@query-param" and set(parameters) == {"name"}:
        return _query_parameter(request.query, parameters["name"])
    if name.startswith("@"):
        if parameters:
            raise ValueError("it takes no parameters")
        return _derived(request, name)
    if name not in request.fields:
        raise ValueError("the request has no such field")
    if not parameters:
        return request.field(name)
    if set(parameters) == {"bs"}:
        return http_sf.ser([line.strip(" \t").encode("latin-1") for line in request.fields[name]])
    if set(parameters) <= {"sf", "key"}:
        return _structured(request.field(name).encode("latin-1"), parameters.get("key"))
    raise ValueError("its parameters do not apply to a request header")


def _derived(request: RequestHead, name: str) -> str:
    target = request.path + (f"?{request.query}" if request.query else "")
    values = {
        "@method": request.method,
        "@authority": request.authority,
        "@path": request.path,
        "@query": f"?{request.query}",
        "@scheme": "https",
        "@request-target": target,
        "@target-uri": f"https://{request.authority}{target}",
    }
    if name not in values:
        raise ValueError("it is not a component of a request")
    return values[name]


def _query_parameter(query: str, name: object) -> str:
    pairs = parse_qsl(query, keep_blank_values=True)
    values = [value for key, value in pairs if quote(key, safe="*") == name]
    if len(values) != 1:
        raise ValueError("the query must have that parameter once")
    return quote(values[0], safe="*")


def _structured(value: bytes, key: object) -> str:
    if key is None:
        try:
            return http_sf.ser(http_sf.parse(value, tltype="dictionary"))
        except ValueError:
            return http_sf.ser(http_sf.parse(value, tltype="list"))
    members: Any = http_sf.parse(value, tltype="dictionary")
    if type(key) is not str or key not in members:
        raise ValueError("the field has no such member")
    return http_sf.ser([members[key]])
