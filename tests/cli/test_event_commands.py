from recall_agent.testing import call, calls


def test_events_are_totalled_and_cited(run_cli, scripted_model):
    for quantity, day in (("0.10", "2026-03-02"), ("0.20", "2026-03-31T23:30")):
        options = ("--quantity", quantity, "--unit", "EUR", "--occurred-at", day)
        assert run_cli("add-event", "expense_food_tea", "tea", *options).code == 0
    assert (
        "2026-03: 2 events, total 0.30 EUR" in run_cli("events", "expense", "--group-by=month").out
    )
    [group] = run_cli("events", "--until", "2026-03-02", "--json").json["aggregates"]
    assert (group["group"], group["total"]) == ("expense_food_tea", "0.10")
    assert "--since must be an ISO date" in run_cli("events", "--since", "03/02/2026").err
    assert "0.30 EUR" in run_cli("overview").out

    answer = f"0.30 EUR [{group['fact_ids'][0][:8]}]"
    scripted_model.will("reply", calls(call("search_memory", query="tea")), answer)
    output = run_cli("ask", "What did I spend on tea?").out
    assert output.startswith(answer) and "0.10 EUR" in output.partition("Sources:")[2]


def test_commitments_are_listed_and_closed(run_cli):
    added = run_cli("add-commitment", "Send the plan", "--due-at", "2026-03-02", "--json").json
    run_cli("add-commitment", "Buy oars", "-u", "kim")
    due = run_cli("commitments", "--all", "--due-before", "2026-03-02", "--json").json
    assert {user: [c["id"] for c in facts] for user, facts in due.items()} == {
        "local": [added["id"]]
    }
    assert run_cli("close-commitment", added["id"][:8]).code == 0
    assert run_cli("commitments", "--json").json == []
    assert "Send the plan" in run_cli("commitments", "--status", "done").out


def test_search_finds_past_values(run_cli):
    for city in ("Leeds", "Porto"):
        run_cli("remember", city, "--key", "city")
    assert "Leeds" in run_cli("search", "city", "--history").out
    assert run_cli("search", "city", "--as-of", "2020-01-01", "--json").json["items"] == []
