"""Postfix's configuration at one moment, as `postconf` reports it."""

import socket
from collections import ChainMap
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, field
from pathlib import Path

from idmx_milter.postfix.settings.syntax import Service, split_list

RESTRICTION_LISTS = tuple(
    f"smtpd_{stage}_restrictions"
    for stage in ("client", "helo", "sender", "relay", "recipient", "data", "end_of_data")
)


@dataclass(frozen=True)
class Settings:
    """All values are expanded. A parameter that this Postfix lacks reads as empty."""

    parameters: MutableMapping[str, str]
    services: tuple[Service, ...]
    # For each service, its overrides and the values that they change by way of `$name`.
    by_service: Mapping[str, dict[str, str]] = field(default_factory=dict)

    def __getitem__(self, name: str) -> str:
        return self.parameters.get(name, "")

    def items(self, name: str) -> list[str]:
        return split_list(self[name])

    def enabled(self, name: str) -> bool:
        return self[name].lower() == "yes"

    def service(self, name: str) -> Service | None:
        """An internal service: `smtp` is the client, not the server on port 25."""
        keys = f"{name}/unix", f"{name}/pass", f"{name}/fifo"
        return next((service for service in self.services if service.key in keys), None)

    def seen_by(self, service: Service | None) -> "Settings":
        """With the `-o` overrides of one service."""
        if service is None:
            return self
        layers = service.options, self.by_service.get(service.key, {}), self.parameters
        return Settings(ChainMap(*layers), self.services, self.by_service)

    def sessions_for(self, name: str, most: int) -> int:
        """How many clients an internal service can serve at once, up to `most`."""
        limit = service.fields[6] if (service := self.service(name)) else "-"
        return min(int(self["default_process_limit"] if limit == "-" else limit) or most, most)

    @property
    def queue_manager(self) -> Service | None:
        return self.service(self["queue_service_name"])

    @property
    def queue_directory(self) -> Path:
        return Path(self["queue_directory"])

    @property
    def socket_directory(self) -> Path:
        """Inside the chroot, where Postfix's services know it as `idmx/`."""
        return self.queue_directory / "idmx"

    @property
    def postlog_socket(self) -> Path | None:
        """Where Postfix logs, unless that is syslog."""
        socket = self.queue_directory / "public" / self["postlog_service_name"]
        return socket if self["maillog_file"] else None

    @property
    def origin(self) -> str:
        """`myorigin`, which on Debian may name a file that holds it."""
        origin = self["myorigin"]
        return Path(origin).read_text().strip() if origin.startswith("/") else origin

    @property
    def smtp_service(self) -> Service | None:
        """The service that delivers to other domains, if it is Postfix's SMTP client."""
        service = self.service(self["default_transport"].partition(":")[0])
        return service if service and service.command == "smtp" else None


def port_of(service: Service) -> int | None:
    """The TCP port that a service listens on, if it has a known one."""
    if service.fields[1] != "inet":
        return None
    port = service.name.rpartition(":")[2]
    if port.isdecimal():
        return int(port)
    try:
        # Not getservbyname(), which can give one thread the answer for another.
        return int(socket.getaddrinfo(None, port, type=socket.SOCK_STREAM)[0][4][1])
    except OSError:
        return None
