"""Parts of messages that have broken other mail software, for `compose` and `send`."""

AWKWARD = {
    "8-bit header and long line": {
        "headers": b"X-Raw: \xa6\xff\r\n",
        "body": b"x" * 3000 + b"\r\n",
    },
    "8-bit subject": {"headers": b"Subject: \xa6\r\n"},
    "lines at the limit": {"body": b"a" * 998 + b"\r\n" + b"b" * 1001 + b"\r\n"},
    "a line of a megabyte": {"body": b"c" * 1_000_000 + b"\r\n"},
    "NUL": {"body": b"before\0after\r\n"},
    "empty body": {"body": b""},
    "no final line end": {"body": b"unfinished"},
    "dots": {"body": b".\r\n..\r\n.hidden\r\n"},
    "folded and bare headers": {
        "headers": b"X-Folded: a\r\n\tb\r\n  c\r\nX-Tight:d\r\nX-Empty:\r\n"
    },
}
