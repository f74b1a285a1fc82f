"""Answers for the scriptable receiver."""

import asyncio

PROBLEMS = "https://idmx-project.org/problems/"


def respond(status, document=b"", headers=None):
    async def answer(exchange):
        await exchange.complete.wait()
        await exchange.respond(status, document, headers)

    return answer


def capabilities(headers=None, **members):
    return respond(200, {"max_message_size": 1 << 30} | members, headers)


def problem(status, identifier, headers=None, **members):
    headers = {"content-type": "application/problem+json"} | (headers or {})
    return respond(status, {"type": PROBLEMS + identifier} | members, headers)


def result(recipient, status="accepted", identifier=None, detail=None, **members):
    if identifier:
        members["problem"] = {"type": PROBLEMS + identifier, "detail": detail}
    return {"recipient": recipient, "status": status} | members


def results(judge):
    """Answers 200 with `judge(recipients)` as the results array."""

    async def answer(exchange):
        await exchange.complete.wait()
        await exchange.respond(200, {"results": judge(exchange.envelope["to"])})

    return answer


def each(*verdict, **members):
    """The same result for every recipient."""
    return results(lambda recipients: [result(to, *verdict, **members) for to in recipients])


accept = each("accepted")


async def hang(exchange):
    await asyncio.Event().wait()


async def hang_up(exchange):
    """Takes the whole request and drops the connection, so the outcome is unknown."""
    await exchange.complete.wait()
    exchange.connection.transport.abort()


LOST_ATTEMPT = (hang_up,) * 3  # a request, and the repeats that follow it at once


def after(event, answer=accept):
    """Holds the request until the test sets `event`, a threading.Event."""

    async def held(exchange):
        while not event.is_set():
            await asyncio.sleep(0.01)
        await answer(exchange)

    return held
