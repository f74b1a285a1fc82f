"""The parameters and master.cf entries that receiving needs."""

from collections.abc import Sequence

from idmx_milter.config.model import Inbound
from idmx_milter.inbound.inject.copies import copies_of_port_25
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.syntax import Service
from idmx_milter.postfix.settings.values import Settings

_KEEPER = (
    f"{{ unix:{names.KEEPER_SOCKET}, protocol=6, default_action=accept,"
    " connect_timeout=2s, command_timeout=4s, content_timeout=10s }"
)
# A table, since an override of smtpd_milters could not follow later edits of main.cf.
# Without milters of the operator's it is empty.
KEEPER_PARAMETERS = {
    names.MILTER_MAPS_HOOK: "",
    "idmx_result_keeper": "${{$smtpd_milters} != {${idmx_milter?{$idmx_milter}}} ?"
    f" {{static:{{$smtpd_milters, {_KEEPER}}}}}}}",
}


def inbound_services(
    services: Sequence[Service], settings: Settings, inbound: Inbound
) -> list[Service]:
    return copies_of_port_25(services, settings, inbound.trust_skips)
