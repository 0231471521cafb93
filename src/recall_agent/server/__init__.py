"""Extensions of LangGraph's server: authentication, the store, HTTP routes and the inspector."""
