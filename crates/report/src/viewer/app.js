// Shows the view that the address names, and shows it again when the store changes.

const VIEWS = new Map([
  ["runs", { show: overviewView, tab: "Runs", follows: true }],
  ["run", { show: runView, follows: true }],
  ["charts", { show: chartsView, tab: "Charts", follows: true }],
  ["rollouts", { show: rolloutsView, tab: "Rollouts", follows: true }],
  ["episode", { show: episodeView }],
  ["compare", { show: compareView }],
  ...(isLive ? [["sql", { show: sqlView, tab: "SQL" }], ["reward", { show: rewardView, tab: "Try a reward" }]] : []),
]);
const POLL_MS = 1500;
const FOCUSABLE = "a[href], button, input, select, textarea, summary, [tabindex]";

const main = document.getElementById("view");
const statusLine = document.getElementById("status");
let renders = 0;
let shownName = null;

function route() {
  const [, name, query] = location.hash.match(/^#\/(\w+)\??(.*)$/s) ?? [null, "runs", ""];
  return { name, view: VIEWS.get(name), params: new URLSearchParams(query) };
}

/** With `isInPlace`, the same view is shown with newer data, and the reader keeps their place. */
async function render({ isInPlace = false } = {}) {
  const ticket = ++renders;
  const { name, view, params } = route();
  main.setAttribute("aria-busy", String(!isInPlace));
  const failure = (error) => [heading("This cannot be shown"), make("p", { class: "card error", role: "alert" }, prose(error.message))];
  const nodes = await (view ? view.show(params) : Promise.reject(new Error("There is no such view here."))).catch(failure);
  if (ticket !== renders) return;

  const focused = document.activeElement;
  const focusedPlace = [...main.querySelectorAll(FOCUSABLE)].indexOf(focused);
  const scrolled = scrollY;
  const wereOpen = [...main.querySelectorAll("details")].map((details) => details.open);
  const tabs = [...VIEWS].filter(([, view]) => view.tab).map(([to, view]) => make("a", { href: address(to), "aria-current": to === name && "page" }, view.tab));
  if (!isInPlace) fill(document.getElementById("nav"), tabs);
  fill(main, nodes).setAttribute("aria-busy", "false");
  if (isInPlace) main.querySelectorAll("details").forEach((details, index) => (details.open = wereOpen[index]));
  document.title = `${main.querySelector("h1").textContent} · rollbook`;

  const sameControl = name === shownName && focused.id && document.getElementById(focused.id);
  const keepsPlace = isInPlace || sameControl;
  (sameControl || (isInPlace ? main.querySelectorAll(FOCUSABLE)[focusedPlace] : main.querySelector("h1")))?.focus({ preventScroll: true });
  scrollTo(0, keepsPlace ? scrolled : (history.state?.scrolled ?? 0));
  shownName = name;
}

/** New data would throw away what someone is typing or choosing. */
function isBeingUsed() {
  const isTyped = [...main.querySelectorAll("input")].some((input) => input.value !== input.defaultValue && input.type !== "checkbox");
  const isChoosing = CSS.supports("selector(:open)") && main.querySelector("select:open");
  return isTyped || isChoosing || main.getAttribute("aria-busy") === "true" || main.querySelector(".plot:hover, .plot:focus-visible, #Metric:focus");
}

async function follow(shownVersion) {
  let version = shownVersion;
  try {
    const latest = await ask({ ask: "version" });
    const waits = latest.version !== version && isBeingUsed();
    const state = waits ? "Newer data waits until you are done here" : "Following the store";
    statusLine.textContent = latest.outage ? `The store cannot be read: ${latest.outage}` : state;
    if (latest.version !== version && !waits) {
      if (route().view?.follows) await render({ isInPlace: true });
      version = latest.version;
    }
  } catch {
    statusLine.textContent = "Not connected, so this may be out of date";
  }
  setTimeout(() => follow(version), POLL_MS);
}

function navigate() {
  const token = location.hash.match(/^#token=(\w+)$/)?.[1];
  if (token) {
    localStorage.setItem("token", token);
    history.replaceState(null, "", address("runs"));
  }
  return render();
}

history.scrollRestoration = "manual";
addEventListener("click", () => history.replaceState({ scrolled: scrollY }, ""), true);
addEventListener("hashchange", navigate);
statusLine.textContent = isLive ? "" : "A report, which does not change";
navigate().then(() => isLive && follow(null));
