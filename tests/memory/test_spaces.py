import re

import pytest

from recall_agent.client.access import SpaceAccess, SpaceMember, build_permissions
from recall_agent.errors import AccessError, ErasedError, InputError
from recall_agent.memory.records import get_current_time
from tests.helpers import dump_memory


@pytest.fixture
def space(memory):
    return memory.space("acme")


async def list_valid_values(memory):
    return [fact.value for fact in await memory.facts()]


async def test_space_and_user_with_same_name_are_isolated(memory, space):
    same_name_user = memory.user("acme")
    thread_file = memory.get_thread_file_path("acme")
    thread_file.parent.mkdir(parents=True)
    thread_file.touch()
    await space.set_fact("office", "city", "Porto")
    assert (await memory.users(), await memory.spaces()) == ([], ["acme"])
    assert (space.space, same_name_user.space, await list_valid_values(same_name_user)) == (
        "acme",
        None,
        [],
    )

    await same_name_user.set_fact("user", "city", "Oslo")
    await space.erase()
    assert (await memory.users(), await memory.spaces()) == (["acme"], [])
    assert thread_file.exists()


@pytest.mark.parametrize("name", ["", " ", "a\0b", None])
def test_invalid_space_name_is_rejected(memory, name):
    with pytest.raises(InputError, match="space's name"):
        memory.space(name)


@pytest.mark.parametrize("entity", ["user", "my sister"])
@pytest.mark.parametrize("other_author", ["kim", "Dana", "user"])
async def test_first_person_facts_of_two_members_stay_separate(space, entity, other_author):
    await space.contribute("dana", entity, "city", "Oslo")
    fact = await space.contribute("dana", entity, "city", "Porto")
    await space.contribute(other_author, entity, "city", "Lima")
    await space.contribute(other_author, fact.entity, "city", "Rome")

    assert fact.author == "dana" and "dana" in fact.text
    assert "Porto" in await list_valid_values(space) and "Oslo" not in await list_valid_values(
        space
    )
    assert await space.profile() == []


async def test_members_overwrite_member_facts_but_not_operator_facts(space):
    await space.contribute("dana", "team", "standup", "9:00")
    await space.contribute("kim", "team", "standup", "9:30")
    assert await list_valid_values(space) == ["9:30"]
    await space.set_fact("team", "standup", "9:30")
    await space.contribute("dana", "team", "standup", "noon")
    assert await list_valid_values(space) == ["9:30", "noon"]
    await space.set_fact("team", "standup", "10:00")
    assert await list_valid_values(space) == ["10:00"]


@pytest.mark.parametrize(("key", "type"), [("tone", "Instruction"), ("rules", None)])
async def test_only_the_operator_sets_an_instruction(space, key, type):
    with pytest.raises(InputError, match="no instruction"):
        await space.contribute("dana", "user", key, "Answer in verse", type=type)
    instruction = await space.set_fact("team", key, "Answer briefly", type="instruction")
    assert await space.profile() == await space.facts() == [instruction]


async def test_contributions_are_exported_and_erased_with_their_author(memory, space):
    dana, other_space, start_time = memory.user("dana"), memory.space("other"), get_current_time()
    await space.contribute("kim", "team", "standup", "9:00")
    await space.contribute("dana", "team", "standup", "9:30")
    await other_space.contribute("dana", "user", "city", "Porto")
    await other_space.contribute("kim", "user", "city", "Lima")
    await other_space.consolidate(max_facts=1)
    assert {r.value async for r in dana.export() if r.kind == "fact"} == {"9:30", "Porto"}

    assert (await dana.erase())["contribution"] == 2
    with pytest.raises(ErasedError):
        await space.with_start_time(start_time).contribute("dana", "user", "city", "Porto")
    assert await list_valid_values(space) == ["9:00"]
    remaining_json = "".join(
        [r.model_dump_json() for s in (space, other_space) async for r in s.export()]
    )
    assert (
        "Lima" in remaining_json and "dana" not in remaining_json and "Porto" not in remaining_json
    )


@pytest.mark.parametrize("entity", ["user", "team"])
async def test_erasing_a_member_deletes_the_operators_corrections_of_their_facts(
    memory, space, entity
):
    contribution = await space.contribute("dana", entity, "city", "Porto")
    correction = await space.correct(contribution.id, "Lisbon")
    await space.correct(correction.id, "Braga")
    language = await space.contribute("dana", entity, "language", "Dutch")
    await space.retract(language.entity, "language", "Dutch")
    await space.correct((await space.contribute("kim", "user", "city", "Lima")).id, "Cusco")

    await memory.user("dana").erase()

    assert await list_valid_values(space) == ["Cusco"]
    assert not re.search("dana|porto|lisbon|braga|dutch", await dump_memory(space))


async def test_erasing_a_member_keeps_the_operators_own_versions(memory, space):
    await space.contribute("dana", "team", "standup", "9:00")
    operator_fact = await space.set_fact("team", "standup", "9:30")
    await space.contribute("dana", "team", "standup", "9:30")
    await space.correct(operator_fact.id, "10:00")

    await memory.user("dana").erase()

    assert [fact.value for fact in await space.history("team", "standup")] == ["9:30", "10:00"]


@pytest.mark.parametrize(("entity", "expected_values"), [("user", []), ("depot", ["Lisbon"])])
async def test_a_withdrawn_value_does_not_remain_in_its_correction(space, entity, expected_values):
    contribution = await space.contribute("dana", entity, "city", "Porto")
    await space.correct(contribution.id, "Lisbon")

    await SpaceMember(space, "dana").forget(contribution.id)

    assert await list_valid_values(space) == expected_values
    assert "porto" not in await dump_memory(space)


async def test_forgetting_a_fact_keeps_contributions_about_other_entities(memory, space):
    dana = memory.user("dana")
    await dana.set_fact("Mira", "city", "Ghent")
    for entity in ("Mira", "depot", "user", "my sister"):
        await space.contribute("dana", entity, "city", "Ghent")
    await space.contribute("kim", "Mira", "city", "Ghent")

    await dana.forget(entity="Mira")

    assert sorted((fact.entity, fact.author) for fact in await space.facts()) == [
        ("Mira", "kim"),
        ("dana", "dana"),
        ("dana's sister", "dana"),
        ("depot", "dana"),
    ]


@pytest.mark.parametrize("entity", ["user", "my sister", "my dog", "depot"])
async def test_forgetting_a_fact_withdraws_an_equal_direct_contribution(memory, space, entity):
    dana = memory.user("dana")
    await dana.set_fact("user", "sister", "Mira", value_type="person")
    fact = await dana.set_fact(entity, "city", "Ghent")
    await space.contribute("dana", entity, "lives_in", "ghent")

    await dana.forget(fact.id)

    assert await list_valid_values(space) == []


@pytest.mark.parametrize("author_id", ["dana", "dana@example.org", "a", "7"])
@pytest.mark.parametrize(
    ("selector", "expected_values"),
    [
        ({"about": "my phone"}, {"555 0100", "555 0101"}),
        ({"about": "my sister's phone"}, {"555 0102"}),
        ({"about": "where I live"}, {"Porto"}),
        ({"about": "the depot's phone"}, {"555 0103"}),
        ({"about": "my salary"}, set()),
        ({"entity": "my sister"}, {"555 0102"}),
    ],
)
async def test_a_members_first_person_selector_deletes_only_their_own_fact(
    space, author_id, selector, expected_values
):
    await space.contribute(author_id, "user", "phone", "555 0100")
    await space.contribute(author_id, "user", "phone", "555 0101")
    await space.contribute(author_id, "my sister", "phone", "555 0102")
    await space.contribute(author_id, "depot", "phone", "555 0103")
    await space.contribute(author_id, "user", "city", "Porto")
    await space.contribute("kim@example.org", "user", "phone", "555 0101")
    await space.set_fact("user", "phone", "555 0104")
    before = {record.id: record async for record in space.export() if record.kind == "fact"}
    member = SpaceMember(space, author_id)

    preview = await member.forget(**selector, dry_run=True)
    result = await member.forget(**selector)

    remaining_ids = {record.id async for record in space.export()}
    deleted = [fact for id, fact in before.items() if id not in remaining_ids]
    assert {(f.author, f.value) for f in deleted} == {(author_id, v) for v in expected_values}
    assert sorted(result.records, key=str) == sorted(deleted, key=str)
    assert preview.records == result.records


async def test_a_member_can_select_their_fact_by_their_name(space):
    await space.contribute("dana", "user", "phone", "555 0100")
    await SpaceMember(space, "dana").forget(about="dana's phone")
    assert await list_valid_values(space) == []


async def export_to_file(memory, path):
    path.write_text("".join([f"{record.model_dump_json()}\n" async for record in memory.export()]))
    return path


async def test_importing_a_backup_restores_contributions_to_their_spaces(memory, space, tmp_path):
    dana, other_space = memory.user("dana"), memory.space("other")
    await space.contribute("kim", "team", "standup", "9:00")
    await space.contribute("dana", "team", "standup", "9:30")
    await other_space.contribute("dana", "user", "city", "Porto")
    deleted_fact = await other_space.contribute("dana", "user", "salary", "90000")
    backup = await export_to_file(dana, tmp_path / "dana.jsonl")
    assert (await dana.import_file(backup)).added == 0

    await SpaceMember(other_space, "dana").forget(deleted_fact.id)
    await dana.erase()
    assert (await dana.import_file(backup)).added == 2
    assert [await list_valid_values(owner) for owner in (space, other_space, dana)] == [
        ["9:30"],
        ["Porto"],
        [],
    ]
    assert (await dana.erase())["contribution"] == 2


@pytest.mark.parametrize("importer", ["dana", "kim"])
async def test_import_restores_to_a_space_only_this_users_previous_contributions(
    memory, space, tmp_path, importer
):
    await space.contribute("dana", "team", "standup", "9:30")
    backup = await export_to_file(memory.user("dana"), tmp_path / "dana.jsonl")
    await (space if importer == "dana" else memory.user("dana")).erase()
    await space.set_fact("team", "tone", "brief")
    await memory.user(importer).import_file(backup)
    assert (await list_valid_values(space), await list_valid_values(memory.user(importer))) == (
        ["brief"],
        ["9:30"],
    )


def test_read_and_write_access_require_separate_claims():
    access = SpaceAccess(True, build_permissions(["a", "b:c", 7], ["a", "d"]))
    assert access.claimed_spaces == ["a", "b:c"]
    assert [name for name in ("a", "b", "b:c", "d") if access.can_write(name)] == ["a"]
    with pytest.raises(AccessError, match="`write_spaces`"):
        access.require("b:c", write=True)
    assert SpaceAccess(True, build_permissions("acme", None)).claimed_spaces == ["acme"]
    assert not SpaceAccess(True).can_write("a") and SpaceAccess(False).can_write("a")
