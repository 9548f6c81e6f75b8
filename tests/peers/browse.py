"""Opens a report in Chromium, in light and in dark, uses it, and prints what it saw.

The arguments are the file, a run to switch to, and a word to search for.
"""

import json
import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

path, run, word = sys.argv[1:]
address = Path(path).as_uri()


def look(browser, scheme):
    page, errors, requests = browser.new_context(color_scheme=scheme, offline=True).new_page(), [], []
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("request", lambda request: request.url == address or requests.append(request.url))
    page.goto(address)
    seen = {"findings": page.inner_text("#findings"), "charts": page.locator("svg").count()}
    page.locator("#findings button").first.click()
    injected = page.locator("img").count()
    page.select_option("#run", run)
    groups = [page.locator("#group option").count()]
    page.fill("#search", word)
    groups.append(page.locator("#group option").count())
    seen |= {"rollouts": page.inner_text("#rollouts"), "injected": injected + page.locator("img").count()}
    page.check("#disagree")
    groups.append(page.locator("#group option").count())
    background = page.evaluate("getComputedStyle(document.body).backgroundColor")
    return seen | {"groups": groups, "errors": errors, "requests": requests, "background": background}


with sync_playwright() as playwright:
    chromium = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    print(json.dumps([look(chromium, scheme) for scheme in ["light", "dark"]]))
