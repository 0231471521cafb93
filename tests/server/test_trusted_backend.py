"""`langgraph dev` in trusted backend mode, where each request specifies its user id."""

import pytest
from langgraph_sdk import get_client

from tests.server.helpers import run_turn

OPTIONS, VARIABLES = ("--no-reload",), {"RECALL_TRUSTED_BACKEND": "true"}


async def test_run_must_specify_the_user_id(server):
    async with get_client(url=server.url, api_key=None) as client:
        for context in (None, {"userId": "dana"}):
            with pytest.raises(Exception, match="names no user"):
                await run_turn(client, "I live in Porto.", context=context)
        await run_turn(client, "I live in Porto.", context={"user_id": "local"})
