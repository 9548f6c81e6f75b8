// The SQL page and the reward editor. Both need the server.

const FIRST_QUERY = "select run_id, stop_reason, count(*) as rollouts\nfrom rollouts\ngroup by all\norder by run_id, rollouts desc";
const FIRST_REWARD = "-- One row per rollout. This pays for ending by itself, and charges for each turn.\nselect\n    rollout_id,\n    (stop_reason = 'completed')::int - 0.1 * turn_count as reward\nfrom rollouts";
const PAUSE_MS = 600;
/** The browser keeps an address of this length, and a longer text is left out of it. */
const MAX_ADDRESS_TEXT = 100_000;

const errorCard = (error) => make("pre", { class: "card error", role: "alert" }, error.message);

/** A sum of rewards, or one that uses another, needs more than its own text. */
const standsAlone = ({ language, text }) => language === "sql" && !/^-- rollbook:.*\b(uses|weights)\b/m.test(text);

/** Gives a function that shows what `work` gives in `place`. One runs at a time, and only the latest is shown. */
function latestIn(place) {
  let waiting = null;
  let isBusy = false;
  return async (work) => {
    waiting = work;
    if (isBusy) return;
    isBusy = true;
    place.setAttribute("aria-busy", "true");
    while (waiting) {
      const next = waiting;
      waiting = null;
      const nodes = await next().catch(errorCard);
      if (!waiting) fill(place, nodes);
    }
    place.setAttribute("aria-busy", "false");
    isBusy = false;
  };
}

function keepInAddress(view, params) {
  if (params.text.length <= MAX_ADDRESS_TEXT) history.replaceState(null, "", address(view, params));
}

async function queryResult(text) {
  const { json, warnings, max_rows } = await ask({ ask: "sql", text });
  // A long whole number would be rounded.
  const rows = JSON.parse(json, (_, value, { source } = {}) => (Number.isInteger(value) && !Number.isSafeInteger(value) ? (source ?? value) : value));
  const cell = ([column, value]) => {
    if (value == null) return make("span", { class: "quiet" }, "null");
    if (column === "rollout_id") return whole(link("episode", { id: value }, String(value)));
    const text = typeof value === "object" ? JSON.stringify(value) : String(value);
    return text.length > 40 ? longText(text) : whole(text);
  };
  const shown = rows.slice(0, max_rows).map((row) => Object.entries(row).map(cell));
  const size = rows.length > max_rows ? notice(`Only the first ${count(max_rows)} rows are shown. \`rollbook sql\` gives them all.`) : quiet(counted(rows.length, "row"));
  return [warnings && notice(warnings), size, rows.length > 0 && table("The result", Object.keys(rows[0]), shown)];
}

async function sqlView(params) {
  const result = make("div", { id: "result" });
  const show = latestIn(result);
  const onkeydown = (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && run(event);
  const editor = make("textarea", { id: "editor", "aria-label": "A query", spellcheck: "false", onkeydown }, params.get("text") ?? FIRST_QUERY);
  function run(event) {
    event?.preventDefault();
    keepInAddress("sql", { text: editor.value });
    show(() => queryResult(editor.value));
  }
  run();
  const hint = make("span", { class: "quiet" }, "Or press Ctrl+Enter. ", link("sql", { text: "describe" }, "List the tables"), prose(", or try `describe rollouts`."));
  return [heading("SQL"), make("form", { onsubmit: run }, editor, make("div", { class: "controls" }, make("button", { id: "run" }, "Run"), hint)), result];
}

function dryRunResult({ scores, comparison }) {
  const sides = comparison ? [comparison.against, scores] : [scores];
  const agreements = comparison?.evaluation ? [comparison.old_agreement, comparison.new_agreement] : [];
  const missing = (side) => Object.entries(side.missing).map(([reason, amount]) => `${count(amount)} ${reason}`).join(", ") || "0";
  const rows = [
    ["Rollouts", ...sides.map((side) => count(side.rollouts))],
    ["Mean reward", ...sides.map((side) => number(side.mean))],
    ["With no reward", ...sides.map(missing)],
    ["Groups that teach nothing", ...sides.map((side) => `${count(side.dead_groups)} of ${count(side.groups)}`)],
    ["Failures that score 1 or more", ...agreements.map((side) => count(side.paid_failures))],
    ["Pairs ordered as the evaluation does", ...agreements.map((side) => `${count(side.same)} of ${count(side.same + side.tied + side.opposite)}`)],
  ];
  const summary = table("The dry run", ["", comparison?.against.reward, "Edited"].filter((header) => header != null), rows.filter((row) => row.length > 1).map(([name, ...values]) => [name, ...values.map((value) => whole(value))]));
  if (!comparison) return summary;
  const change = (values) => whole(values.map(number).join(" → "));
  const moves = comparison.moved_most.map((move) => [whole(episodeLink(move.rollout_id)), change(move.rewards), change(move.advantages)]);
  return [
    summary,
    make("p", { id: "changes" }, `${count(comparison.raised)} score higher and ${count(comparison.lowered)} lower. ${counted(comparison.sign_flips, "advantage")} would change sign.`),
    moves.length > 0 && table("The largest changes", ["Changed most", "Reward", "Advantage"], moves),
  ];
}

async function rewardView(params) {
  const names = (await source.overview()).filter((run) => !run.damage).map((run) => run.name);
  const run = params.get("run") ?? names[0];
  if (!run) return [heading("Try a reward"), make("p", {}, "The store has no runs yet.")];
  const { rewards, reward_in_force } = (await source.run(run)).details;
  const stored = rewards.filter((reward) => reward.kind === "training");
  const old = stored.find((reward) => reward.label === (params.get("against") ?? reward_in_force)) ?? stored.at(-1);
  const against = old?.label;
  const result = make("div", { id: "result" });
  const show = latestIn(result);
  let pause = null;
  const oninput = () => (clearTimeout(pause), (pause = setTimeout(() => editor.isConnected && edited(), PAUSE_MS)));
  const editor = make("textarea", { id: "editor", rows: 16, "aria-label": "A reward, in SQL", spellcheck: "false", oninput }, params.get("text") ?? (old && standsAlone(old) ? old.text : FIRST_REWARD));
  const tryIt = () => show(() => ask({ ask: "rescore", run, against, text: editor.value }).then(dryRunResult));
  const edited = () => (keepInAddress("reward", { run, against, text: editor.value }), tryIt());
  const change = (changes) => go("reward", { run, text: editor.value === editor.defaultValue ? params.get("text") : editor.value, ...changes });
  tryIt();
  return [
    heading("Try a reward"),
    make("div", { class: "controls" }, choice("Run", names.map((name) => [name, name]), run, (run) => change({ run })), old && choice("Against", stored.map(({ label }) => [label, label]), against, (against) => change({ against }))),
    make("div", { class: "pair" }, make("div", {}, editor, quiet(prose(`This is a dry run, so nothing is stored. Parameters have the values that the text gives them. To keep the scores, save the text as mine.sql and run \`rollbook rescore --run ${run} --reward mine.sql\`.`))), result),
  ];
}
