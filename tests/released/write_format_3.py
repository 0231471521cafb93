"""Writes the contents of `format-3.tar.xz`: what format 3 added. It runs on release 0.4.0 only.

Usage: python write_format_3.py OUTPUT_DIRECTORY
"""

import asyncio
import sys
from datetime import UTC, date, datetime
from pathlib import Path

from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from recall_agent import Memory
from recall_agent.agent.graph import build_graph
from recall_agent.server.store import MemoryStore, user_namespace
from recall_agent.testing import ScriptedModel, claim, notes

DAY = date(2026, 3, 2)


async def write_records(memory):
    user = memory.user("dana")
    for quantity in ("4.20", "4.20", "9"):
        event = await user.add_event(
            "expense_food", "lunch", quantity=quantity, unit="EUR", occurred_at=DAY
        )
    await user.correct(event.id, quantity="8.50")
    await user.add_commitment("Send the plan", due_at=DAY)
    await user.close_commitment((await user.add_commitment("Call the plumber")).id)
    await user.set_fact("user", "order", "put risks first", applies_to="status update")
    await user.set_fact("user", "boss", "Raj", at=datetime(2026, 3, 9, tzinfo=UTC), since=DAY)
    await user.add_document("prices.md", "# Prices\n| Item | EUR |\n|---|---|\n| Kettle | 30 |")
    await user.add_messages(
        [{"role": "user", "content": "My locker code word is marzipan."}], thread="log"
    )
    await user.forget(about="marzipan")
    await memory.space("acme").contribute("dana", "user", "office", "Matosinhos")
    value = {"title": "Oars", "text": "Buy a pair for the boat"}
    namespace = (*user_namespace("dana"), "notes")
    await MemoryStore(memory).aput(namespace, "1", value, index=["title", "text"])


async def write_threads(memory, model, saver):
    graph = build_graph(memory, checkpointer=saver)

    async def send(text, thread, reply, *claims):
        model.will("reply", reply)
        model.will("notes", notes(*claims))
        config = {"configurable": {"thread_id": thread}}
        await graph.ainvoke({"messages": text}, config, context={"user_id": "dana"})

    claims = claim("My gym is Ironworks", "gym", "Ironworks"), claim("I box", "sport", "boxing")
    await send("My gym is Ironworks", "stated", "Noted.", *claims)
    await send("Which gym do I go to?", "shown", "Ironworks, and it opens at six.")


async def main(output_directory):
    model = ScriptedModel()
    async with Memory.open(output_directory / "data", model=model) as memory:
        await write_records(memory)
        threads_path = memory.get_thread_file_path("dana")
        threads_path.parent.mkdir(parents=True)
        async with AsyncSqliteSaver.from_conn_string(str(threads_path)) as saver:
            await write_threads(memory, model, saver)
        lines = [f"{record.model_dump_json()}\n" async for record in memory.user("dana").export()]
        (output_directory / "user.jsonl").write_text("".join(lines))
    model.verify()


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
