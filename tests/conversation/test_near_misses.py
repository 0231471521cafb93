from recall_agent import Message
from recall_agent.testing import notes


async def test_why_lists_what_did_not_fit_in_the_context(agent, model, user):
    trips = ("by train with Ana", "for a tile museum tour", "to eat sardines", "during a heat wave")
    await user.add_messages(
        Message(role="user", thread=trip, content=f"I once went to Lisbon {trip}, and liked it.")
        for trip in trips
    )
    model.will("reply", "Often.")
    model.will("notes", notes())

    state = await agent.send("When did I go to Lisbon?", recall_tokens=60)

    why = await user.why(state["messages"][0].id, thread="t1")
    missed = [await user.get(miss.id) for miss in why.near_misses]
    assert why.shown and missed and all(record.text not in state["recalled"] for record in missed)
