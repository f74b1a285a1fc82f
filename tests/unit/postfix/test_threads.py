import asyncio
import threading

from idmx_milter.postfix.settings.threads import ask_tables


def test_tables_that_hang_leave_the_other_threads_free():
    async def run():
        release = threading.Event()
        hung = [ask_tables(release.wait) for _ in range(100)]
        try:
            return await asyncio.wait_for(asyncio.to_thread(lambda: "done"), 30)
        finally:
            release.set()
            await asyncio.gather(*hung)

    assert asyncio.run(run()) == "done"
