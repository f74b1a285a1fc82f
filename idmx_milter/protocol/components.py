"""The parts of an HTTP request that a signature can cover (RFC 9421 §2)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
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
        if len(lines := self.fields.get(name, ())) == 1:
            return lines[0].strip(" \t")
        return ", ".join(line.strip(" \t") for line in lines)


class Components:
    """Parses a field or the query once, however many of its members a signature covers."""

    def __init__(self, request: RequestHead) -> None:
        self._request = request
        self._dictionaries: dict[str, Any] = {}

    def value(self, name: str, parameters: Mapping[str, Any]) -> str:
        """Raises ValueError if the request has no such component."""
        for parameter, value in parameters.items():
            if not (type(value) is str if parameter in ("key", "name") else value is True):
                raise ValueError(f"its parameter {parameter} has the wrong type")
        if name == "@query-param" and set(parameters) == {"name"}:
            return self._query_parameter(parameters["name"])
        if not name.startswith("@"):
            return self._field(name, parameters)
        if parameters:
            raise ValueError("it takes no parameters")
        return self._derived(name)

    def _derived(self, name: str) -> str:
        request = self._request
        match name:
            case "@method":
                return request.method
            case "@authority":
                return request.authority
            case "@path":
                return request.path
            case "@query":
                return f"?{request.query}"
            case "@scheme":
                return "https"
            case "@request-target":
                return request.path + (f"?{request.query}" if request.query else "")
            case "@target-uri":
                return f"https://{request.authority}{self._derived('@request-target')}"
        raise ValueError("it is not a component of a request")

    @cached_property
    def _query(self) -> dict[str, list[str]]:
        values: dict[str, list[str]] = {}
        for name, value in parse_qsl(self._request.query, keep_blank_values=True):
            values.setdefault(_percent_encode(name), []).append(_percent_encode(value))
        return values

    def _query_parameter(self, name: str) -> str:
        if len(self._query.get(name, ())) != 1:
            raise ValueError("the query must have that parameter once")
        return self._query[name][0]

    def _field(self, name: str, parameters: Mapping[str, Any]) -> str:
        request = self._request
        if name not in request.fields:
            raise ValueError("the request has no such field")
        if not parameters:
            return request.field(name)
        if set(parameters) == {"bs"}:
            lines = request.fields[name]
            return http_sf.ser([line.strip(" \t").encode("latin-1") for line in lines])
        if not set(parameters) <= {"sf", "key"}:
            raise ValueError("its parameters do not apply to a request header")
        if "key" in parameters:
            if parameters["key"] not in self._dictionary(name):
                raise ValueError("the field has no such member")
            return http_sf.ser([self._dictionary(name)[parameters["key"]]])
        try:
            return http_sf.ser(self._dictionary(name))
        except ValueError:  # a list, or an item, which reads as a list of one
            return http_sf.ser(http_sf.parse(request.field(name).encode("latin-1"), tltype="list"))

    def _dictionary(self, name: str) -> Any:
        if name not in self._dictionaries:
            value = self._request.field(name).encode("latin-1")
            self._dictionaries[name] = http_sf.parse(value, tltype="dictionary")
        return self._dictionaries[name]


def _percent_encode(text: str) -> str:
    """§2.2.8: the form-urlencoded set, which unlike `quote` has the tilde and not the star."""
    return quote(text, safe="*").replace("~", "%7E")
