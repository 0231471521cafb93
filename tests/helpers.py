"""Helpers that return a user's stored records as text or lists, for assertions."""


async def dump_memory(user):
    return "\n".join([record.model_dump_json() async for record in user.export()]).lower()


async def list_fact_values(user):
    return sorted(fact.value for fact in await user.facts())
