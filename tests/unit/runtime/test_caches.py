import asyncio

from idmx_milter.runtime.caches import BatchCache


def test_keys_that_are_wanted_together_cost_one_lookup_and_errors_are_not_kept():
    batches = []

    async def look_up(keys):
        batches.append(sorted(keys))
        if len(batches) == 1:
            raise OSError("the table is down")
        return {key: -key for key in keys}

    async def run():
        cache = BatchCache(look_up, 3600)
        failed = await asyncio.gather(cache.get(1), cache.get(2), return_exceptions=True)
        assert [type(error) for error in failed] == [OSError, OSError]
        assert await asyncio.gather(*map(cache.get, [1, 2, 2, 3])) == [-1, -2, -2, -3]
        assert (await cache.get(1), await cache.get(2, fresh=True)) == (-1, -2)

    asyncio.run(run())
    assert batches == [[1, 2], [1, 2, 3], [2]]
