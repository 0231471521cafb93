"""The `http.app` of langgraph.json."""

from recall_agent.server.app_factory import create_server_app

app = create_server_app()
