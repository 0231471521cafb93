"""Functions that tests run in a spawned process, which requires an importable module."""

import asyncio

from recall_agent import Memory


def erase_user(settings, user_id):
    async def run():
        async with Memory.open(settings=settings) as memory:
            await memory.user(user_id).erase()

    asyncio.run(run())
