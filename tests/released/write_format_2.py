"""Writes the contents of `format-2.tar.xz`. It runs on commit e8c1db4 only.

Usage: python write_format_2.py OUTPUT_DIRECTORY
"""

import asyncio
import sys
from datetime import UTC, datetime
from pathlib import Path

from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.types import interrupt

from recall_agent import Memory, MemoryMiddleware, Message
from recall_agent.agent.graph import build_graph
from recall_agent.agent.tools import TOOLS
from recall_agent.server.store import MemoryStore, user_namespace
from recall_agent.settings import Settings
from recall_agent.testing import ScriptedModel, call, calls, claim, notes

HANDBOOK = "# Trains\nBook second class.\n\n# Hotels\nThe nightly limit is 140 EUR."
LONG_MESSAGE = "The itinerary has many stops. " * 40


@tool
def book_table(restaurant: str) -> str:
    """Book a table."""
    return f"Booked {restaurant}: {interrupt(f'Book {restaurant}?')}"


@tool
def track_parcel() -> str:
    """Return the parcel's location."""
    return "The parcel is at depot ZX48."


async def write_records(memory):
    user, space = memory.user("dana"), memory.space("acme")
    await user.set_fact("user", "city", "Leeds", at=datetime(2024, 1, 1, tzinfo=UTC))
    await user.set_fact("user", "city", "Porto", at=datetime(2026, 6, 2, tzinfo=UTC))
    await user.set_fact("user", "sister", "Mira", value_type="person")
    await user.set_fact("my sister", "allergy", "gluten")
    await user.set_fact("user", "replies", "Answer in British English", type="instruction")
    await user.add_document("recipes.md", "# Soup\nSimmer the lentils for 25 minutes.")
    await user.add_messages(
        [
            Message(id="1", thread="log", role="user", content="My locker code word is marzipan."),
            Message(id="2", thread="log", role="user", content="I row on Sundays."),
        ]
    )
    await user.forget(about="marzipan")
    await space.add_document("travel.md", HANDBOOK)
    await space.set_fact("team", "standup", "9:30")
    await space.contribute("dana", "user", "office", "Matosinhos")
    await memory.user("kim").set_fact("user", "city", "Oslo")
    store = MemoryStore(memory)
    await store.aput((*user_namespace("dana"), "notes"), "1", {"text": "Buy oars", "count": 2})
    await store.aput(("settings",), "theme", {"name": "dark"}, index=False)


async def write_threads(memory, model, saver):
    graph = build_graph(memory, tools=[*TOOLS, book_table, track_parcel], checkpointer=saver)
    host = create_agent(model, middleware=[MemoryMiddleware(memory)], checkpointer=saver)

    async def send(text, thread, *replies, agent=graph, **context):
        model.will("reply", *replies)
        config = {"configurable": {"thread_id": thread}}
        context["user_id"] = "dana"
        await agent.ainvoke({"messages": text}, config, context=context, durability="exit")

    model.always("notes", notes())
    model.always("summary", "Dana is planning a trip.")
    await memory.user("dana").learn()

    model.will("notes", notes(claim("I am allergic to peanuts", "allergy", "peanuts")))
    await send("I am allergic to peanuts", "summarized", "Noted.")
    plan = call("update_plan", to_do=["book the ferry"], done=["pick a date"])
    await send(LONG_MESSAGE, "summarized", calls(plan), "That is a long trip.")
    await send("Add Vigo to it.", "summarized", "Added.")

    await send("Off the record: I am quitting in zanzibar.", "private", "Understood.")
    await send("What time is it?", "incognito", "Noon.", incognito=True)
    await send("Where is my parcel?", "parcel", calls(call("track_parcel")), "At depot ZX48.")
    await send("A table, please.", "paused", calls(call("book_table", restaurant="Tasca")))

    model.will("notes", notes(claim("I keep bees", "hobby", "bees")))
    await send("I keep bees", "host", "Lovely.", agent=host)

    model.will("notes", notes(claim("My gym is Ironworks", "gym", "Ironworks")))
    await send("My gym is Ironworks", "purged", "Ironworks, noted.")
    await send("I swim too.", "purged", "Good.")
    await memory.user("dana").forget(about="Ironworks")


async def main(output_directory):
    model, settings = ScriptedModel(), Settings(history_tokens=250)
    async with Memory.open(output_directory / "data", settings=settings, model=model) as memory:
        await write_records(memory)
        threads_path = memory.threads_file("dana")
        threads_path.parent.mkdir(parents=True)
        async with AsyncSqliteSaver.from_conn_string(str(threads_path)) as saver:
            await write_threads(memory, model, saver)
        for name, owner in {"user": memory.user("dana"), "space": memory.space("acme")}.items():
            lines = [f"{record.model_dump_json()}\n" async for record in owner.export()]
            (output_directory / f"{name}.jsonl").write_text("".join(lines))
    model.verify()


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
