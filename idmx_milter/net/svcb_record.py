"""dnspython refuses a whole response for one SVCB record that it does not like."""

from typing import Any

import dns.exception
import dns.rdata
import dns.rdataclass
import dns.rdatatype
from dns.rdtypes.IN.SVCB import SVCB


class _TolerantSvcb(SVCB):
    @classmethod
    def from_wire_parser(cls, rdclass: Any, rdtype: Any, parser: Any, origin: Any = None) -> Any:
        start = parser.current
        try:
            if parser.get_uint16() == 0:
                target = parser.get_name(origin)
                parser.get_remaining()  # RFC 9460 §2.4.2: an alias's parameters are ignored
                return SVCB(rdclass, rdtype, 0, target, {})  # type: ignore[no-untyped-call]
            parser.seek(start)
            return SVCB.from_wire_parser(rdclass, rdtype, parser, origin)
        except (dns.exception.DNSException, ValueError):
            parser.seek(start)
            return dns.rdata.GenericRdata(rdclass, rdtype, parser.get_remaining())


def is_malformed(record: object) -> bool:
    return isinstance(record, dns.rdata.GenericRdata)


def register() -> None:
    """`register_type` takes only types that dnspython lacks."""
    dns.rdata._rdata_classes[dns.rdataclass.IN, dns.rdatatype.SVCB] = _TolerantSvcb
