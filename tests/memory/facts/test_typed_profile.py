from enum import Enum
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from recall_agent.errors import InputError
from recall_agent.memory.facts.operations import describe_fields


class Customer(BaseModel):
    name: str = "unknown"
    team_size: int | None = Field(None, gt=0, alias="teamSize", description="People in the team")
    plan: Literal["free", "pro"] = "free"
    region: Enum("Region", {"EU": "eu", "US": "us"}) | None = None
    allergies: list[str] = []
    floors: list[int] | None = None


async def test_fields_get_their_types_or_their_defaults(user):
    for key, value in [("team size", "9"), ("team size", "12"), ("allergy", "nuts")]:
        await user.set_fact("user", key, value)
    await user.set_fact("user", "allergy", "pollen")
    await user.set_fact("user", "allergy", "soy")
    await user.retract("user", "allergy", "pollen")
    await user.set_fact("Mira", "plan", "pro")
    await user.set_fact("user", "name", "Dana", confirmed=False)
    assert await user.profile_as(Customer) == Customer(teamSize=12, allergies=["nuts", "soy"])


async def test_invalid_field_is_logged_without_its_value_and_other_fields_are_kept(user, caplog):
    invalid_fact = await user.set_fact("user", "team_size", "a dozen")
    await user.set_fact("user", "plan", "pro")
    for floor in ("3", "the top one", "5"):
        await user.set_fact("user", "floor", floor, many=True)
    assert await user.profile_as(Customer) == Customer(plan="pro", floors=[3, 5])
    assert f"{invalid_fact.id} does not fit Customer.team_size" in caplog.text
    assert "Customer.floors" in caplog.text and "dozen" not in caplog.text


async def test_missing_required_field_is_named_in_the_error(user):
    class Strict(BaseModel):
        city: str

    with pytest.raises(InputError, match=r"Strict\.city"):
        await user.profile_as(Strict)


def test_fields_are_described_for_the_extraction_prompt():
    assert describe_fields(Customer).splitlines()[1:] == [
        "- name",
        "- team_size: People in the team; digits only",
        "- plan: one of free, pro",
        "- region: one of eu, us",
        "- allergies: many, one fact for each value",
        "- floors: digits only; many, one fact for each value",
    ]
