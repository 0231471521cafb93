"""The inspector in real Chromium, served as `recall-agent inspect` serves it."""

import json
import re
import shutil
import signal
import socket
import subprocess
from contextlib import contextmanager

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

from recall_agent import Memory, Message
from recall_agent.errors import SettingsError
from recall_agent.memory.episodes import record_episode
from recall_agent.memory.facts.normalization import build_fact
from recall_agent.memory.facts.versions import add_facts
from recall_agent.memory.records import (
    Episode,
    Source,
    Step,
    derive_id,
    derive_passage_id,
    get_current_time,
)
from recall_agent.memory.transfer import SAMPLE
from recall_agent.server.app_factory import serve_inspector
from recall_agent.settings import Settings
from tests.server.dev_server import CLI_COMMAND, build_environment
from tests.server.helpers import SECRET, add_turn_with_diagnostics, build_auth_header, serve_http

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
MARKUP = '<img src=x onerror="window.ran=1"><b>bold</b>'

pytestmark = [
    pytest.mark.skipif(not CHROMIUM, reason="needs chromium or google-chrome"),
    pytest.mark.asyncio(loop_scope="module"),
]
expect.set_options(timeout=30_000)


@contextmanager
def run_inspector(project_directory, **variables):
    command, variables = [*CLI_COMMAND, "inspect", "--port", "0"], build_environment(**variables)
    with subprocess.Popen(
        command, cwd=project_directory, env=variables, stdout=subprocess.PIPE
    ) as process:
        try:
            yield next(w for w in process.stdout.readline().decode().split() if "://" in w)
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def project_directory(tmp_path_factory):
    project_directory = tmp_path_factory.mktemp("inspector")
    async with Memory.open(
        project_directory / ".recall", settings=Settings(_env_file=None)
    ) as memory:
        await memory.user("sample").import_file(SAMPLE)
        await memory.user("editor").set_fact("user", "city", "Leeds")
        await memory.space("acme").add_document("policy.md", "# Trains\nBook second class.")
        await memory.space("acme").contribute("kim", "team", "standup", "9:30")
        await memory.user("talker").add_messages(
            [Message(role="user", content=f"Line {number}") for number in range(120)]
        )
        planner = memory.user("planner")
        for key, quantity, unit, day in [
            ("run", 5, "km", "2026-03-02"),
            ("run", 10, "km", "2026-03-05"),
            ("run", 3, MARKUP, "2026-03-05"),
        ]:
            await planner.add_event(key, MARKUP, quantity=quantity, unit=unit, occurred_at=day)
        await planner.add_commitment(MARKUP, due_at="2026-03-02")
        await add_turn_with_diagnostics(planner)
        markup_user = memory.user(MARKUP, actor=MARKUP)
        message = Message(id="m", thread=MARKUP, role="user", name=MARKUP, content=MARKUP)
        await markup_user.add_messages([message])
        source = Source(thread=MARKUP, message_id="m", passage_id=derive_passage_id(MARKUP, "m"))
        fact_fields = {"importance": 1, "value_type": MARKUP, "quote": MARKUP, "source": source}
        fact = build_fact(markup_user.repository, "user", "pet", MARKUP, **fact_fields)
        add_facts(markup_user.repository, [fact], MARKUP)
        text_fields = dict.fromkeys(("thread", "task", "outcome", "lesson", "feedback"), MARKUP)
        steps = [Step(tool=MARKUP, arguments=MARKUP)]
        episode = Episode(
            id=derive_id(1), at=get_current_time(), message_id="m", steps=steps, **text_fields
        )
        await markup_user._run(record_episode, episode)
    return project_directory


@pytest.fixture(scope="module")
def url(project_directory):
    with run_inspector(project_directory) as url:
        yield url


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(executable_path=CHROMIUM)


@pytest_asyncio.fixture(loop_scope="module")
async def page(browser):
    """Yield a page, and fail on any script error, CSP violation or non-loopback request."""
    page, violations = await browser.new_page(), []
    page.on("pageerror", lambda error: violations.append(error))
    page.on("console", lambda line: "Content Security" in line.text and violations.append(line))
    page.on("request", lambda request: "//127.0.0.1:" in request.url or violations.append(request))
    yield page
    await page.close()
    assert not violations


async def open_section(page, title):
    await page.locator("nav a", has_text=title).click()
    await expect(page.locator("main h2")).to_have_text(title)


async def search(page, query):
    await page.get_by_label("Message", exact=True).fill(query)
    await page.keyboard.press("Enter")
    await expect(page.locator("main h2")).to_contain_text("would be given")


async def test_fact_shows_its_quote_and_previous_versions(page, url):
    await page.goto(f"{url}#user=sample")
    await page.locator(".card", has_text="Porto").click()
    await expect(page.locator("aside mark")).to_have_text("I moved to Porto")
    await expect(page.locator(".timeline a")).to_have_text(["Porto", "Leeds"])
    await page.locator(".timeline a", has_text="Leeds").click()
    await expect(page.locator("aside .badge")).to_have_text("replaced")


async def test_graph_is_rendered_and_navigable(page, url):
    await page.goto(f"{url}#user=sample&view=graph")
    await expect(page.locator(".edge text", has_text="sister")).to_be_visible()
    await page.locator(".node", has_text="Mira").locator("circle").click()
    await expect(page.locator(".ring-0 text")).to_have_text("Mira")
    await expect(page.locator("main .row")).to_contain_text("gluten")


async def test_search_shows_the_context_and_score_components(page, url):
    await page.goto(f"{url}#user=sample")
    await expect(page.locator("main h2")).to_have_text("Profile")
    async with page.expect_response("**/memory/search?*") as response_info:
        await search(page, "What can my sister eat?")
    search_result = await (await response_info.value).json()
    assert "gluten" in search_result["text"]
    assert (
        await page.locator("pre").text_content()
        == f"{search_result['profile']}\n\n{search_result['text']}"
    )
    signals = [value for value in search_result["items"][0]["signals"].values() if value]
    await expect(page.locator("main .row").first.locator("p .badge")).to_have_count(len(signals))


async def test_correct_export_and_forget(page, url):
    await page.goto(f"{url}#user=editor&view=fact")
    await page.locator("main .row").click()
    await page.get_by_role("button", name="Correct").click()
    await page.get_by_label("New value").fill("Porto")
    await page.keyboard.press("Enter")
    await expect(page.locator(".timeline a")).to_have_text(["Porto", "Leeds"])

    async with page.expect_download() as download:
        await page.get_by_role("button", name="Export").click()
    lines = map(json.loads, (await (await download.value).path()).read_text().splitlines())
    assert {line["value"] for line in lines if line["kind"] == "fact"} == {"Leeds", "Porto"}

    for button_name, expected_row_count in (("Cancel", 2), ("Forget for good", 0)):
        await page.locator("aside").get_by_role("button", name="Forget").click()
        await expect(page.locator("dialog h2")).to_have_text("Forget 2 facts?")
        await page.get_by_role("button", name=button_name).click()
        await expect(page.locator("main .row")).to_have_count(expected_row_count)


async def test_long_lists_are_paginated(page, url):
    await page.goto(f"{url}#user=talker&view=message")
    show_more_button = page.get_by_role("button", name="Show more")
    await expect(show_more_button).to_be_visible()
    assert await page.locator("main .row").count() <= 50
    while await show_more_button.is_visible():
        await show_more_button.click()
        await expect(page.locator("main button")).to_be_enabled()
    await page.locator("main .row").last.click()
    await expect(page.locator("aside h2")).to_contain_text("Line")
    await expect(page.locator("main .row")).to_have_count(120)


async def test_filter_covers_pages_that_are_not_loaded(page, url):
    await page.goto(f"{url}#user=talker&view=message")
    await page.get_by_label("Filter").fill("line 11")
    await expect(page.locator("main .row", has_text=re.compile(r"Line 11\d"))).to_have_count(10)
    await page.get_by_label("Filter").fill("no such text")
    await expect(page.locator("main .empty")).to_have_text("Nothing matches.")


async def test_opens_an_existing_user_or_the_one_in_the_query(page, url):
    await page.goto(url)
    await expect(page.get_by_label("User")).to_have_value(MARKUP)
    await page.goto(f"{url}?user_id=sample")
    await open_section(page, "Messages")
    thread = page.locator(".thread", has_text="made-up-hello")
    await expect(thread.locator(".row")).to_contain_text(["I'm Dana", "Hello", "Two", "Noted"])


async def test_each_unit_of_a_series_has_a_chart(page, url):
    await page.goto(f"{url}#user=planner&view=events")
    await expect(page.locator("figcaption")).to_have_text(["run15 km", f"run3 {MARKUP}"])
    bars = page.locator("figure").first.locator(".bar")
    assert [await bar.get_attribute("height") for bar in await bars.all()] == ["50", "100"]
    await bars.last.click()
    await expect(page.locator("aside h2")).to_contain_text("10 km")


async def test_overdue_commitment_can_be_closed(page, url):
    await page.goto(f"{url}#user=planner&view=commitments")
    await expect(page.locator("main h3")).to_have_text("overdue")
    await page.locator("main .row", has_text=MARKUP).click()
    await page.get_by_role("button", name="Done").click()
    await expect(page.locator("main h3")).to_have_text("done")


async def test_message_shows_rejected_claims_and_near_misses(page, url):
    await page.goto(f"{url}#user=planner&view=message")
    await page.locator("main .row").click()
    await expect(page.locator("aside .row")).to_contain_text(
        ["Not in the message.", "score 0.50", "Deleted, or in a space."]
    )


async def test_stored_markup_is_rendered_as_text_in_every_view(page, url):
    async def assert_rendered_as_text(selector):
        await expect(page.locator(selector)).to_contain_text("<img src=x")
        assert (
            await page.locator("img").count()
            == await page.get_by_text("bold", exact=True).count()
            == 0
        )

    await page.goto(f"{url}#user=nobody")
    await expect(page.locator("main .empty")).to_be_visible()
    await page.get_by_label("User").fill(MARKUP)
    await page.keyboard.press("Enter")
    await assert_rendered_as_text("main")
    for title in ("Audit log", "Episodes", "Messages", "Facts"):
        await open_section(page, title)
        await page.locator("main .row").first.click()
        await assert_rendered_as_text("main")
        await assert_rendered_as_text("aside")
    await page.get_by_role("button", name="Forget").click()
    await assert_rendered_as_text("dialog")
    await page.keyboard.press("Escape")
    await open_section(page, "Graph")
    await assert_rendered_as_text("svg")
    await search(page, MARKUP)
    await expect(page.locator("pre")).to_contain_text("img src=x")
    assert await page.evaluate("window.ran") is None


async def test_browser_rejects_inner_html_assignment(browser, url):
    page = await browser.new_page()
    await page.goto(url)
    script = "() => { try { document.body.innerHTML = 'x' } catch (error) { return error.name } }"
    assert await page.evaluate(script) == "TypeError"


async def test_cross_origin_page_can_neither_read_nor_delete(page, url):
    api_url = url.replace("/inspector", "/memory")
    with serve_http(lambda _: ("text/html", "<p>Another page")) as other_origin:
        await page.goto(other_origin)
        read_script = "url => fetch(url).then(() => 'read', () => 'blocked')"
        assert await page.evaluate(read_script, f"{api_url}/export?user_id=sample") == "blocked"
        post_script = """url => fetch(url, {method: 'POST', mode: 'no-cors',
                                     body: new Blob(['{"entity": "user"}'])})"""
        async with page.expect_response("**/forget?*") as response_info:
            await page.evaluate(post_script, f"{api_url}/forget?user_id=sample")
    assert (await response_info.value).status == 403


async def test_authentication_prompts_for_a_token_and_shows_its_subject(page, project_directory):
    with run_inspector(project_directory, RECALL_JWT_SECRET=SECRET) as url:
        await page.goto(f"{url}#user=editor")
        for expiry, expected_text in (({"exp": 1}, "expired"), ({}, "Tidewater Labs")):
            await page.get_by_label("Token").fill(
                build_auth_header("sample", spaces=["acme"], **expiry)["Authorization"][7:]
            )
            await page.keyboard.press("Enter")
            await expect(page.locator("main")).to_contain_text(expected_text)
        await expect(page.get_by_label("User")).to_have_value("sample")
        await page.get_by_label("Space").select_option("acme")
        await expect(page.locator("main")).to_contain_text("9:30")


async def test_space_can_be_selected_and_its_document_deleted(page, url):
    await page.goto(f"{url}#user=sample")
    await page.get_by_label("Space").select_option("acme")
    await page.locator("main .row", has_text="9:30").click()
    await expect(page.locator("aside")).to_contain_text("Added by kim")
    await open_section(page, "Documents")
    await page.locator("main .row", has_text="second class").click()
    await page.get_by_role("button", name="Forget document").click()
    await page.get_by_role("button", name="Forget for good").click()
    await expect(page.locator("main")).to_contain_text("Nothing here yet")
    await page.get_by_label("Space").select_option("")
    await expect(page.get_by_label("User")).to_have_value("sample")


async def test_port_in_use_error_names_the_port(memory):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with pytest.raises(SettingsError, match=f"port {port}"):
            await serve_inspector(memory, port, None, None)
