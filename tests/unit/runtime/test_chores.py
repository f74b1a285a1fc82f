import asyncio

from idmx_milter.runtime import chores


def test_a_lasting_fault_is_logged_once_and_so_is_its_end(caplog, monkeypatch):
    monkeypatch.setattr(chores, "_PAUSE_AFTER_FAILURE", 0)
    caplog.set_level("INFO")
    reported = []

    async def run():
        script, done = [OSError("disk full")] * 3 + [None, None], asyncio.Event()

        async def chore():
            if not script:
                done.set()
            elif error := script.pop(0):
                raise error

        chores.Chores(on_error=reported.append).every(0, "tidying", chore)
        await done.wait()

    asyncio.run(run())
    assert caplog.messages == ["tidying: disk full", "tidying: in order again"]
    assert list(map(str, reported)) == ["disk full"] * 3
