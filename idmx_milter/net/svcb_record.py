"""dnspython refuses a whole response for one SVCB record that it does not like."""

import contextlib

import dns.exception
import dns.message
import dns.name
import dns.rdata
import dns.rdataclass
import dns.rdatatype
import dns.wire

_IN, _SVCB = dns.rdataclass.IN, dns.rdatatype.SVCB
_ALIAS = b"\0\0"  # its priority


def read_message(wire: bytes) -> dns.message.Message:
    """Raises DNSException for any other fault than in the data of an SVCB record."""
    message = dns.message.from_wire(wire, ignore_trailing=True, continue_on_error=True)
    if message.errors and _add_refused_records(message, wire) < len(message.errors):
        dns.message.from_wire(wire, ignore_trailing=True)  # which raises
    return message


def is_malformed(record: object) -> bool:
    return isinstance(record, dns.rdata.GenericRdata)


def _add_refused_records(message: dns.message.Message, wire: bytes) -> int:
    parser, added = dns.wire.Parser(wire, 4), 0
    questions, *counts = parser.get_struct("!HHHH")
    for _ in range(questions):
        _name(parser)
        parser.get_bytes(4)
    for section, count in zip(message.sections[1:], counts, strict=True):
        for _ in range(count):
            name = _name(parser)
            rdtype, rdclass, ttl, length = parser.get_struct("!HHIH")
            start, data = parser.current, parser.get_bytes(length)
            if (rdclass, rdtype) != (_IN, _SVCB):
                continue
            try:
                dns.rdata.from_wire(_IN, _SVCB, wire, start, length)
            except dns.exception.DNSException:
                records = message.find_rrset(section, name, _IN, _SVCB, create=True)
                records.add(_salvage(data), ttl if ttl < 2**31 else 0)  # RFC 2181 §8
                added += 1
    return added


def _name(parser: dns.wire.Parser) -> dns.name.Name:
    name, length = dns.name.from_wire(parser.wire, parser.current)
    parser.get_bytes(length)
    return name


def _salvage(data: bytes) -> dns.rdata.Rdata:
    """RFC 9460 §2.4.2: an alias's parameters are ignored."""
    with contextlib.suppress(dns.exception.DNSException):
        if data.startswith(_ALIAS):
            _name(parser := dns.wire.Parser(data, len(_ALIAS)))
            return dns.rdata.from_wire(_IN, _SVCB, data, 0, parser.current)
    return dns.rdata.GenericRdata(_IN, _SVCB, data)
