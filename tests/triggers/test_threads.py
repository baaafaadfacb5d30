import asyncio
import threading

from airflow_provider_rayxla.triggers.threads import Threads


def test_calls_that_hang_do_not_hold_up_the_others():
    threads, released = Threads("test"), threading.Event()

    async def main():
        hung = [asyncio.create_task(threads.run(released.wait, 60)) for _ in range(6)]
        await asyncio.sleep(0)
        await threads.run(released.set)
        return await asyncio.gather(*hung)

    assert asyncio.run(main()) == [True] * 6
