// Where the data comes from: the server of `rollbook ui`, or what a report holds.

const PAGE_ROWS = 50;
const held = JSON.parse(document.getElementById("data").textContent);
const isLive = held === null;

async function ask(question) {
  const request = { method: "POST", headers: { authorization: `Bearer ${localStorage.getItem("token")}` }, body: JSON.stringify(question) };
  const response = await fetch("/api", request).catch(() => Promise.reject(new Error("The viewer's server has stopped. Start it again with `rollbook ui`.")));
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

const served = {
  overview: () => ask({ ask: "overview" }),
  run: (name) => ask({ ask: "run", name }),
  rollouts: (listing) => ask({ ask: "rollouts", listing }),
  episode: (id) => ask({ ask: "episode", id }),
};

const isMarkedRight = (episode) => episode.marks.at(-1)?.is_right ?? null;

const VERDICT_TESTS = {
  passed: (row) => row.success === 1,
  failed: (row) => row.success === 0,
  paid_failure: (row) => row.is_overpaid,
  unevaluated: (row) => row.success == null,
  unscored: (row) => row.reward == null,
  marked: (row) => isMarkedRight(reported.episode(row.rollout_id)) != null,
};

/** The text around `word`, in the places that the server searches too. */
function snippetOf(row, word) {
  const { messages, calls } = reported.episode(row.rollout_id);
  const said = messages.flatMap((message) => [message.role === "system" ? "" : message.content, message.reasoning ?? ""]);
  const texts = [...said, ...calls.map((call) => `${call.name ?? ""} ${call.arguments}`), `${row.task_id} ${row.rollout_id}`];
  const text = texts.find((text) => text.toLowerCase().includes(word));
  const start = Math.max(0, text?.toLowerCase().indexOf(word) - 40);
  return text?.slice(start, start + 100 + word.length);
}

const reported = {
  overview: () => held.runs.map((run) => run.summary),
  run(name) {
    const run = held.runs.find((run) => run.summary.name === name);
    if (!run) throw new Error(`The run \`${name}\` is not in this report.`);
    return run;
  },
  episode(id) {
    const run = held.runs.find((run) => Object.hasOwn(run.episodes, id));
    if (!run) throw new Error(`This rollout is not among those that the report holds. Read it in \`rollbook ui\`, or with \`rollbook show ${id}\`.`);
    return run.episodes[id];
  },
  rollouts({ run, step, last_step = step, split, stop, group, verdict, search, sort = "step", ascending, page = 0 }) {
    const runs = run ? [this.run(run)] : held.runs;
    const isChosen = (row) =>
      (step == null || step <= row.step) &&
      (last_step == null || row.step <= last_step) &&
      (!split || (split === "train" ? row.is_training : row.split === split && !row.is_training)) &&
      (!stop || row.stop_reason === stop) &&
      (!group || row.group_id === group) &&
      (!verdict || VERDICT_TESTS[verdict](row));
    const word = search?.trim().toLowerCase();
    const chosen = runs.flatMap((run) => run.rollouts).filter(isChosen);
    const rows = word ? chosen.map((row) => ({ ...row, snippet: snippetOf(row, word) })).filter((row) => row.snippet) : chosen;
    const compare = (a, b) => (a > b) - (a < b);
    rows.sort((a, b) => compare(a[sort] == null, b[sort] == null) || compare(a[sort], b[sort]) * (ascending ? 1 : -1) || compare(a.rollout_id, b.rollout_id));
    const sum = (of) => runs.reduce((total, run) => total + of(run), 0);
    const sample = { kept: sum((run) => run.rollouts.length), of: sum((run) => run.summary.totals.rollouts) };
    return { rows: rows.slice(page * PAGE_ROWS, (page + 1) * PAGE_ROWS), total: rows.length, sample };
  },
};

const source = isLive ? served : reported;
