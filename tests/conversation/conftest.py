from tests.agent.conftest import agent, build_agent  # noqa: F401
