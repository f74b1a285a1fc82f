import functools
import ipaddress
import itertools

from tests.lab.lab import Lab
from tests.lab.nameserver import BLOCKLIST
from tests.lab.namespace import run
from tests.lab.postfix import USERS
from tests.lab.stacks.package import PackagedHost, install_package
from tests.lab.stacks.profiles import PROFILES
from tests.lab.stacks.sql import MariaDb


class StackLab(Lab):
    """A lab with the package's accounts, so that on every host the daemons run unprivileged."""

    host_class = PackagedHost

    def __enter__(self):
        super().__enter__()
        try:
            self.command = install_package(self)
            # Plain Postfix that takes all mail. Strangers write from it, unless a test says.
            self.outside = self.host("outside.test", catch_all=True)
        except BaseException:
            self.__exit__()
            raise
        self._loopbacks = itertools.count(1)
        return self

    @functools.cached_property
    def mariadb(self):
        return MariaDb(self)

    def stack(self, profile, domain=None, users=USERS, start=True):
        """One of PROFILES, without the product. With `start=False`, call `start`."""
        domain = domain or f"{profile}.test"
        stack = PROFILES[profile](self, domain, self.new_address(f"mx.{domain}"), users)
        self._add(stack)
        if start:
            stack.start()
        return stack

    def new_loopback(self):
        """What 127.0.0.1 is on a real server. Connections to it still come from 127.0.0.1."""
        address = f"127.0.1.{next(self._loopbacks)}"
        run("ip", "address", "add", f"{address}/8", "dev", "lo")
        return address

    def client(self, name, listed=False):
        """The address of a new SMTP client called `name`, if `listed` on every blocklist."""
        address = self.new_address(name)
        if listed:
            key = ipaddress.ip_address(address).reverse_pointer.removesuffix(".in-addr.arpa")
            self.dns.set(f"{key}.{BLOCKLIST}", "A", "127.0.0.4", publish=False)
        self.dns.publish()
        return address
