"""What the bridge serves: two paths, and a problem document for everything else."""

import functools
import logging
import re
import time
from email.utils import formatdate

from idmx_milter.config.model import Inbound
from idmx_milter.inbound import report
from idmx_milter.inbound.context import LiveContext
from idmx_milter.inbound.http.exchange import Response
from idmx_milter.inbound.reception import Reception
from idmx_milter.inbound.refusal import Code, Refusal
from idmx_milter.inbound.request import Address, HttpRequest, Incoming
from idmx_milter.protocol import documents, problems
from idmx_milter.protocol.capabilities import CAPABILITIES_PATH, DEFAULT_CACHE_AGE, VERSION
from idmx_milter.protocol.signature import MESSAGES_PATH

log = logging.getLogger(__name__)

_METHODS = {MESSAGES_PATH: ("POST",), CAPABILITIES_PATH: ("GET", "HEAD")}
_MAJOR_VERSION = re.compile(r"/(v[0-9]+)(?:/|\Z)")
_JSON = {"content-type": "application/json"}


class App:
    def __init__(self, context: LiveContext, reception: Reception) -> None:
        self.running: set[HttpRequest] = set()
        self._context = context
        self._reception = reception

    async def respond(self, incoming: Incoming, peer: Address | None) -> Response:
        self.running.add(request := HttpRequest(incoming, peer, self._context.last.inbound))
        try:
            status, headers, body = await self._respond(request)
        finally:
            self.running.remove(request)
        fields = headers | {
            "content-length": str(len(body)),
            "date": _date(int(time.time())),
            "x-request-id": request.id,
        }
        lines = [(name.encode(), value.encode()) for name, value in fields.items()]
        return Response(status, lines, b"" if request.head.method == "HEAD" else body)

    async def _respond(self, request: HttpRequest) -> tuple[int, dict[str, str], bytes]:
        try:
            _check_proxy(request, self._context.last.inbound)
            _check_target(request)
            if request.head.path == MESSAGES_PATH:
                return 200, _JSON, await self._reception.receive(request, self._context)
            report.capabilities()
            headers = _JSON | {"cache-control": f"max-age={DEFAULT_CACHE_AGE}"}
            return 200, headers, self._context.last.capabilities.encode()
        except Refusal as refusal:
            return _problem(request, refusal)
        except Exception:
            log.exception("request_id=%s", request.id)
            return _problem(request, Refusal(Code.INTERNAL_ERROR, "this server has a fault"))


@functools.lru_cache(1)
def _date(second: int) -> str:
    return formatdate(second, usegmt=True)


def _check_proxy(request: HttpRequest, inbound: Inbound) -> None:
    """The fault is in this host's set-up, so the answer is one that makes no mail bounce."""
    if inbound.tls or request.forwarded:
        return
    cause = (
        "the proxy sent no address in X-Forwarded-For"
        if request.proxied
        else "the client is not in inbound.trusted_proxies"
    )
    raise Refusal(Code.PROXY_REQUIRED, "this port takes requests only from its proxy", cause=cause)


def _check_target(request: HttpRequest) -> None:
    method, path = request.head.method, request.head.path
    if not request.speaks_idmx:
        raise Refusal(Code.HTTP2_REQUIRED, "IDMX requires HTTP/2")
    if path not in _METHODS:
        if (version := _MAJOR_VERSION.match(path)) and version[1] != VERSION:
            detail = f"this server speaks IDMX {VERSION}"
            raise Refusal(Code.UNSUPPORTED_VERSION, detail, members={"versions": [VERSION]})
        raise Refusal(Code.UNKNOWN_PATH, f"this server has only {' and '.join(_METHODS)}")
    if method not in _METHODS[path]:
        allowed = ", ".join(_METHODS[path])
        raise Refusal(
            Code.METHOD_NOT_ALLOWED, f"{path} takes {allowed}", headers={"allow": allowed}
        )


def _problem(request: HttpRequest, refusal: Refusal) -> tuple[int, dict[str, str], bytes]:
    report.refusal(request, refusal)
    headers = {"content-type": problems.MEDIA_TYPE, **refusal.headers}
    return refusal.status, headers, documents.encode(refusal.document(request.id))
