import json


async def send_message(agent, text, thread, user_id="dana"):
    config = {"configurable": {"thread_id": thread}}
    return await agent.ainvoke({"messages": text}, config, context={"user_id": user_id})


def is_superset(current, released):
    """Later formats add fields, and change none but the version."""
    if isinstance(released, dict):
        return all(is_superset(current[key], released[key]) for key in released.keys() - {"format"})
    if isinstance(released, list):
        return len(current) == len(released) and all(
            map(is_superset, current, released, strict=True)
        )
    return current == released


async def assert_has_exported_records(owner, export_path, record_count):
    released = [json.loads(line) for line in export_path.read_text().splitlines()]
    current = {record.id: record.model_dump(mode="json") async for record in owner.export()}
    assert len(released) == record_count
    assert [r for r in released if not is_superset(current[r["id"]], r)] == []
