"""What a caller can set for one run. Studio shows it as a form."""

from pydantic import Field

from recall_agent.conversation import RunOptions

from .prompts import SYSTEM_PROMPT


class Context(RunOptions):
    """Beside these it has memory's own options, such as `user_id` and `timezone`."""

    model: str | None = Field(
        None, description="The model that replies: the configured one, or an allowed one."
    )
    system_prompt: str = Field(
        SYSTEM_PROMPT,
        max_length=20_000,
        description="Who the agent is. The rules on using memory are added to it.",
        json_schema_extra={"langgraph_type": "prompt"},
    )
    max_steps: int | None = Field(
        None, ge=1, description="Model calls before the agent stops. At most RECALL_MAX_STEPS."
    )
