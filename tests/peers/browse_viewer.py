"""Uses the viewer and a report of the same store in Chromium, and holds what they show against SQL.

The arguments are the viewer's address, the report, the binary, and the markup that some transcripts hold. The working
folder has the pipeline of the run `healthy`. If SCREENSHOTS names a folder, each view is drawn there.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlencode

from playwright.sync_api import expect, sync_playwright

LIVE, REPORT, BINARY, MARKUP = sys.argv[1:]
expect.set_options(timeout=120_000)


def rollbook(*words):
    return subprocess.run([BINARY, *words], check=True, capture_output=True, text=True).stdout


def sql(query):
    return [list(row.values()) for row in json.loads(rollbook("sql", "--format", "json", query))]


def count(where):
    return sql(f"select count(*) from graded_rollouts where {where}")[0][0]


def is_near(text, value):
    return abs(float(text) - value) <= 0.006 * abs(value)


class Reader:
    """One tab, in which nothing may fail or leave the page."""

    def __init__(self, browser, address, **settings):
        self.root = address.split("#")[0]
        self.is_live = address == LIVE
        self.page = browser.new_context(offline=not self.is_live, **settings).new_page()
        self.page.set_default_timeout(120_000)
        self.problems = []
        self.page.on("pageerror", lambda error: self.problems.append(str(error)))
        self.page.on("request", lambda request: request.url.startswith(self.root) or self.problems.append(request.url))
        self.page.goto(address)
        self.settle("Runs")

    def settle(self, heading):
        expect(self.page.locator("h1")).to_have_text(heading)
        expect(self.page.locator('[aria-busy="true"]')).to_have_count(0)
        assert not self.problems and self.page.locator("main img, main script").count() == 0, self.problems

    def open(self, view, heading, **params):
        self.page.evaluate("document.querySelector('h1').textContent = ''")
        self.page.goto(f"{self.root}#/{view}?{urlencode(params, doseq=True)}")
        self.settle(heading)

    def rows(self, label):
        rows = self.page.get_by_role("region", name=label, exact=True).locator("tbody tr")
        return rows.evaluate_all("rows => rows.map(row => [...row.cells].map(cell => cell.innerText))")

    def expect_total(self, total):
        expect(self.page.locator("#total")).to_have_text(f"{total:,} rollout{'s' * (total != 1)}")

    def readings(self, title, step):
        chart = self.page.locator(".chart", has=self.page.get_by_role("heading", name=title, exact=True))
        chart.locator(".plot").press("Home")
        for _ in range(step + 1):
            if chart.locator(".step").inner_text() == f"At step {step}:":
                return chart.locator(".reading").all_inner_texts()
            chart.locator(".plot").press("ArrowRight")
        raise AssertionError(f"{title} has no step {step}")

    def draw(self, name):
        if folder := os.environ.get("SCREENSHOTS"):
            self.page.screenshot(path=f"{folder}/{'live' if self.is_live else 'report'}-{name}.png", full_page=True)


def overview(reader):
    rows = {row[0].split()[0]: row for row in reader.rows("Runs")}
    assert next(iter(rows)) == "trl" and "paid_behaviour" in rows["trl"][1], rows
    paid = count("run_id = 'trl' and is_overpaid")
    assert f"{paid} paid failures" in rows["trl"][1]
    assert all(row[4] == f"{count(f'run_id = {name!r}'):,}" for name, row in rows.items()), rows
    assert "with no evaluation" in rows["logs"][3] and "forked from healthy@2" in rows["fork"][0]
    best = next(run for run in json.loads(rollbook("status", "--format", "json")) if run["run"] == "healthy")
    test = best["milestones"][-1]["test"]
    assert f"{100 * test['rate']:.1f}% ({100 * test['low']:.1f} to {100 * test['high']:.1f})" in rows["healthy"][2]
    reader.draw("overview")


def findings_and_history(reader):
    page = reader.page
    page.get_by_role("link", name="trl", exact=True).click()
    reader.settle("trl")
    reader.draw("run")
    example = page.locator(".finding a").first
    rollout_id = f"trl/{example.inner_text()}"
    example.press("Enter")
    reader.settle(rollout_id)
    expect(page.locator("h1")).to_be_focused()
    [[expected, reward, advantage]] = sql(
        f"""select expected, reward, advantage from graded_rollouts as graded
        join tasks on tasks.run_id = graded.run_id and tasks.task_id = graded.task_id
        join advantages on advantages.rollout_id = graded.rollout_id and method = 'imported'
        where graded.rollout_id = '{rollout_id}'"""
    )
    text = page.inner_text("main")
    assert "This is an example of the finding" in text and expected in page.inner_text(".task")
    assert is_near(re.search(r"Reward\s+(\S+)\s", text)[1], reward)
    assert is_near(re.search(r"(\S+) \(imported\)", text)[1], advantage)
    reader.draw("example")
    page.reload()
    reader.settle(rollout_id)
    page.go_back()
    reader.settle("trl")
    expect(page.locator(".finding").first).to_contain_text("paid_behaviour")


def charts(reader):
    reader.open("charts", "Charts", run=["fork", "trl"], metric=["reward", "rollout/tool_calls/invalid"])
    by_step = "select avg(reward) from graded_rollouts where is_training and run_id = '{}' and step in ({})"
    # The fork's first two steps are its parent's, and its third trained on all three of its parent's.
    for step, sampler, steps in [(1, "healthy", "1"), (3, "healthy", "1, 2, 3"), (4, "fork", "4")]:
        fork, trl = reader.readings("reward", step)
        assert is_near(fork, sql(by_step.format(sampler, steps))[0][0]), (step, fork)
        assert is_near(trl, sql(by_step.format("trl", step))[0][0]), (step, trl)
    assert reader.readings("reward", 30)[0] == "no value"
    reader.draw("charts")
    reader.readings("reward", 3)
    reader.page.keyboard.press("Enter")
    reader.settle("Rollouts")
    reader.expect_total(count("run_id = 'healthy' and step <= 3 and is_training"))


def search_and_groups(reader):
    page = reader.page
    reader.open("rollouts", "Rollouts", run="logs")
    for word, total in [("ONERROR", 1), ("long-task", 1), ("house rules", 0), ("100%_", 1), ("_", 1), ("'; --", 0)]:
        page.fill("#search", word)
        page.evaluate("document.querySelector('#total').textContent = ''")
        page.press("#search", "Enter")
        reader.expect_total(total)
        assert total == 0 or page.locator("tbody mark").first.inner_text().lower() == word.lower()
    ids = dict(sql("select content, rollout_id from messages where run_id = 'logs' and role = 'user'"))
    reader.open("episode", ids["Second opening."], id=ids["Second opening."])
    assert "Second opening." in page.inner_text(".task") and "First opening." not in page.inner_text("#transcript")
    assert MARKUP in page.inner_text("#transcript")
    page.get_by_role("link", name="compare").click()
    reader.settle("Two rollouts, from where they diverge")
    assert [text.split()[-2] for text in page.locator(".task").all_inner_texts()] == ["Second", "First"]
    assert page.inner_text("#shared summary") == "They share 1 message"
    reader.draw("compare")

    long = ids["Question 0"]
    reader.open("episode", long, id=long)
    stored = sql(f"select content from messages where rollout_id = '{long}' order by message_index")
    assert page.locator(".message .content").all_text_contents() == [content for [content] in stored]
    assert len(stored) > 62 and max(len(content) for [content] in stored) > 5000


def on_a_phone_in_the_dark(browser, address):
    reader = Reader(browser, address, color_scheme="dark", viewport={"width": 375, "height": 700})
    page = reader.page
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(21, 23, 26)"
    [[long]] = sql("select rollout_id from rollouts where task_id = 'long-task'")
    for view, heading, params in [
        ("runs", "Runs", {}),
        ("run", "healthy", {"name": "healthy"}),
        ("charts", "Charts", {}),
        ("rollouts", "Rollouts", {}),
        ("episode", long, {"id": long}),
    ]:
        reader.open(view, heading, **params)
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), view
        reader.draw(f"phone-{view}")
    page.locator(".message").nth(50).scroll_into_view_if_needed()
    expect(page.locator(".task")).to_be_in_viewport()


def filters_and_behaviours(reader):
    page = reader.page
    reader.open("rollouts", "Rollouts", run="trl")
    page.select_option("#Verdict", "failed")
    reader.expect_total(count("run_id = 'trl' and success = 0"))
    page.get_by_role("link", name="Task", exact=True).click()
    expect(page.get_by_role("link", name="Task ↓")).to_be_focused()
    page.click("#Next")
    expect(page.locator("main")).to_contain_text("page 2 of")
    order = "where run_id = 'trl' and success = 0 order by task_id desc, rollout_id limit 50 offset 50"
    assert [[f"trl/{row[0]}"] for row in reader.rows("Rollouts")] == sql(
        f"select rollout_id from graded_rollouts {order}"
    )
    reader.draw("rollouts")
    [[name, total]] = sql(
        """select behaviour || coalesce(' (' || scope || ')', ''), rollouts from current_behaviours
        where run_id = 'trl' order by rank limit 1"""
    )
    reader.open("rollouts", "Rollouts", run="trl", behaviour=name)
    reader.expect_total(total)


def tokens_and_marks(reader):
    page = reader.page
    first, second = [f"healthy/rl-0001-train/g0000/{member}" for member in (0, 1)]
    reader.open("episode", first, id=first)
    page.locator(".message summary").first.click()
    [[text, logprobs]] = sql(
        f"select decode_tokens(sampled_ids, run_id), logprobs from turns where rollout_id = '{first}' and turn = 0"
    )
    tokens = page.locator(".message details").first.locator(".token")
    titles = tokens.evaluate_all("tokens => tokens.map(token => token.title.split(': ')[1])")
    assert all(is_near(title, logprob) for title, logprob in zip(titles, logprobs, strict=True)), (titles, text)
    for rollout_id, presses in [(first, ["Wrong", "Right"]), (second, ["Right", "Right", "Wrong"])]:
        reader.open("episode", rollout_id, id=rollout_id, again=1)
        for words in presses:
            button = page.get_by_role("button", name=words)
            was_pressed = button.get_attribute("aria-pressed")
            button.press("Enter")
            expect(button).not_to_have_attribute("aria-pressed", was_pressed)
    page.locator(".message summary").first.click()
    reader.draw("episode")
    reader.open("rollouts", "Rollouts", verdict="marked")
    reader.expect_total(2)
    rollbook("rescore", "--run", "healthy", "--evaluation", "marked")
    marked = "select rollout_id, reward from rewards where reward_name = 'marked' and reward is not null order by 1"
    assert sql(marked) == [[first, 1], [second, 0]]


def editors(reader):
    page = reader.page
    query = "select run_id, count(*) as n, 9007199254740993 as big from rollouts group by 1 order by 1"
    reader.open("sql", "SQL")
    page.fill("#editor", query)
    page.press("#editor", "Control+Enter")
    page.reload()
    reader.settle("SQL")
    assert reader.rows("The result") == [[str(value) for value in row] for row in sql(query)]
    reader.draw("sql")

    reader.open("reward", "Try a reward", run="trl")
    page.fill("#editor", "select rollout_id, rewrad from rollouts")
    expect(page.locator("#result .error")).to_contain_text("rewrad")
    page.fill("#editor", "select rollout_id, 0.25 as reward from rollouts")
    higher, lower = [count(f"run_id = 'trl' and reward {sign} 0.25") for sign in "<>"]
    expect(page.locator("#changes")).to_contain_text(f"{higher:,} score higher and {lower:,} lower")
    assert sql("select count(*) from rewards where reward_name = 'edited'") == [[0]]
    reader.draw("reward")


def a_run_advances(reader):
    reader.open("run", "fork", name="fork")
    expect(reader.page.locator(".state")).to_contain_text("4 RL steps")
    rollbook("run", "crossing.toml", "--set", "name=fork", "--from", "healthy@2", "--steps", "5")
    expect(reader.page.locator(".state")).to_contain_text("5 RL steps")
    [[reward]] = sql("select avg(reward) from graded_rollouts where is_training and run_id = 'fork' and step = 5")
    assert is_near(reader.readings("Reward and success", 5)[0], reward)


with sync_playwright() as playwright:
    chromium = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    for address in [Path(REPORT).as_uri(), LIVE]:
        reader = Reader(chromium, address, viewport={"width": 1280, "height": 800})
        for check in [overview, findings_and_history, charts, search_and_groups]:
            check(reader)
        on_a_phone_in_the_dark(chromium, address)
    for check in [filters_and_behaviours, tokens_and_marks, editors, a_run_advances]:
        check(reader)
    stranger = chromium.new_context().new_page()
    stranger.goto(LIVE.split("#")[0])
    expect(stranger.locator("main")).to_contain_text("which has its token")
