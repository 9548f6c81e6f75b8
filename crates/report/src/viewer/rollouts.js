// The table of rollouts.

const COLUMNS = { rollout_id: "Rollout", task_id: "Task", step: "Step", reward: "Reward", success: "Evaluation", stop_reason: "Ended", turn_count: "Turns" };
const SPLITS = [["", "all"], ["train", "training"], ["val", "validation"], ["test", "test"]];
const VERDICTS = [["", "all"], ["passed", "passed"], ["failed", "failed"], ["paid_failure", "failed, and paid"], ["unevaluated", "not evaluated"], ["unscored", "no reward"], ["marked", "marked"]];
const STOP_REASONS = "completed turn_limit turn_token_limit episode_token_limit context_limit time_limit invalid_call_limit sampler_error environment_error agent_error replay_miss unknown".split(" ");

function listingOf(params) {
  const listing = Object.fromEntries(params);
  ["step", "last_step", "page"].filter((name) => params.has(name)).forEach((name) => (listing[name] = Number(listing[name])));
  if (params.has("ascending")) listing.ascending = true;
  return listing;
}

function filters(listing, runs) {
  const change = (changes) => go("rollouts", { ...listing, page: null, ...changes });
  const search = make("input", { id: "search", type: "search", size: 30, value: listing.search });
  const step = make("input", { id: "step", type: "number", min: 0, value: listing.step });
  const lastStep = make("input", { id: "last-step", type: "number", min: 0, value: listing.last_step });
  return make(
    "form",
    { class: "controls", onsubmit: (event) => (event.preventDefault(), change({ search: search.value, step: step.value, last_step: lastStep.value })) },
    choice("Run", [["", "all"], ...runs.map((run) => [run.name, run.name])], listing.run, (run) => change({ run, behaviour: null, group: null })),
    choice("Split", SPLITS, listing.split, (split) => change({ split })),
    choice("Verdict", VERDICTS, listing.verdict, (verdict) => change({ verdict })),
    choice("Ended", [["", "all"], ...STOP_REASONS.map((reason) => [reason, reason])], listing.stop, (stop) => change({ stop })),
    field("Step", step),
    field("Up to", lastStep),
    field("An id, or text outside the system message", search),
    make("button", { id: "find" }, "Find"),
  );
}

function sortHeader(listing, [column, words]) {
  const isSorted = (listing.sort ?? "step") === column;
  const href = address("rollouts", { ...listing, page: null, sort: column, ascending: isSorted && !listing.ascending ? 1 : null });
  return make("a", { id: `sort ${column}`, href }, words, isSorted && (listing.ascending ? " ↑" : " ↓"));
}

function rolloutRow(row, { run, search }) {
  const name = run ? episodeLink(row.rollout_id, { search }) : link("episode", { id: row.rollout_id, search }, row.rollout_id);
  const text = row.snippet == null ? row.preview : marked(row.snippet, search);
  return [whole(name), marked(row.task_id, search), String(row.step), number(row.reward), verdict(row), row.stop_reason, String(row.turn_count), longText(text)];
}

async function rolloutsView(params) {
  const listing = listingOf(params);
  const [runs, { rows, total, sample, is_examples }] = await Promise.all([source.overview(), source.rollouts(listing)]);
  const page = listing.page ?? 0;
  const turn = (to, words) => make("a", { id: words, href: address("rollouts", { ...listing, page: to || null }) }, words);
  const narrowed = (key, words) => make("p", {}, "Only ", words, ". ", link("rollouts", { ...listing, page: null, [key]: null }, "Show the others too"));
  const headers = [...Object.entries(COLUMNS).map((column) => sortHeader(listing, column)), listing.search ? "Found in" : "Final reply, to 100 characters"];
  return [
    heading("Rollouts"),
    filters(listing, runs.filter((run) => !run.damage)),
    sample?.kept < sample?.of && notice(`This report holds ${count(sample.kept)} of these runs' ${count(sample.of)} rollouts, and favours examples and disagreements. Filters and counts here cover only those; \`rollbook ui\` has them all.`),
    listing.group && narrowed("group", `the group ${listing.group}`),
    listing.behaviour && !isLive && notice("A report does not know which rollouts have a behaviour, so these include the others; `rollbook ui` does."),
    listing.behaviour && isLive && narrowed("behaviour", [is_examples ? "examples of " : "rollouts with ", make("b", {}, prose(listing.behaviour))]),
    make("p", { class: "links" }, make("span", { id: "total" }, counted(total, "rollout")), total > PAGE_ROWS && make("span", { class: "quiet" }, `page ${count(page + 1)} of ${count(Math.ceil(total / PAGE_ROWS))}`), page > 0 && turn(page - 1, "Previous"), (page + 1) * PAGE_ROWS < total && turn(page + 1, "Next")),
    rows.length > 0 && table("Rollouts", headers, rows.map((row) => rolloutRow(row, listing))),
  ];
}
