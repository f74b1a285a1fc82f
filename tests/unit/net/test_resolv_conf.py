import pytest

from idmx_milter.net.resolv_conf import ResolvConf, parse

LOCAL = ("127.0.0.1",)


@pytest.mark.parametrize(
    ("content", "servers"),
    [
        (b"", LOCAL),
        (b"nameserver localhost\n", LOCAL),
        (b"nameserver\nnameserver \n192.0.2.1\n", LOCAL),
        (b"nameserver \x1c\nnameserver a\0b\n", LOCAL),
        (b" nameserver 192.0.2.1\nNameserver 192.0.2.2\n#nameserver 192.0.2.3\n", LOCAL),
        (b"nameserver 192.0.2.1:53\nnameserver [::1]\nnameserver https://dns.test/\n", LOCAL),
        (b"nameserver localhost\nnameserver\t 192.0.2.1 # caf\xe9", ("192.0.2.1",)),
        (b"search a..b \xff\ndomain\nnameserver 192.0.2.1\r\n", ("192.0.2.1",)),
        (b"nameserver 127.53\nnameserver 0x7f.0.0.010\n", ("127.0.0.53", "127.0.0.8")),
        (b"nameserver fe80::1%eth0\nnameserver ::1%lo\n", ("fe80::1%eth0", "::1")),
        (b"".join(b"nameserver ::%d\n" % n for n in range(1, 6)), ("::1", "::2", "::3")),
    ],
)
def test_servers(content, servers):
    assert parse(content).servers == servers


@pytest.mark.parametrize(
    ("options", "timeout", "tcp_only"),
    [
        (b"ndots:x rotate unheard-of", 5, False),
        (b"timeout:2 use-vc", 2, True),
        (b"timeout:9\noptions timeout:3s", 3, False),
        (b"timeout:0", 1, False),
        (b"timeout:soon", 1, False),
    ],
)
def test_options(options, timeout, tcp_only):
    assert parse(b"options " + options) == ResolvConf(LOCAL, timeout, tcp_only)
