"""Hands mail to Postfix through an smtpd, which takes the sender for an outside client."""

from idmx_milter.inbound.inject.injection import Arrival
from idmx_milter.inbound.inject.judge import Judge
from idmx_milter.inbound.inject.result_keeper import ResultKeeper
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.values import Settings
from idmx_milter.postfix.smtp.client import Reply
from idmx_milter.protocol.trace import TraceStyle

_RATE_LIMITS = ("smtpd_client_message_rate_limit", "smtpd_client_recipient_rate_limit")


class SmtpdInjector:
    relay = names.INBOUND_SMTPD

    def __init__(self, judge: Judge, settings: Settings, keeper: ResultKeeper) -> None:
        self._judge = judge
        self._keeper = keeper
        smtpd = settings.seen_by(settings.service(names.INBOUND_SMTPD))
        filtered = smtpd["smtpd_proxy_filter"] or smtpd["content_filter"]
        secret = smtpd[names.RESULTS_SECRET] if filtered else ""
        self.trace_style = TraceStyle(
            is_last_hop=False, myhostname=settings["myhostname"], secret=secret
        )
        # A proxy filter has few processes to spare, and a second try would count against a rate.
        limited = any(smtpd[name] not in ("", "0") for name in _RATE_LIMITS)
        self.takes_inflow = not (smtpd["smtpd_proxy_filter"] or limited)

    async def inject(self, arrival: Arrival) -> list[Reply]:
        with self._keeper.watching(arrival.content):
            return [answer.reply for answer in await self._judge.offer(arrival, with_content=True)]

    async def check(self, arrival: Arrival) -> list[Reply]:
        return await self._judge.check(arrival)
