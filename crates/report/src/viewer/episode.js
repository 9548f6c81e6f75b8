// One episode in full, and two side by side.

/** A token that was at least this unlikely has its log-probability written beside it. */
const NOTABLE_LOGPROB = -0.05;

const callsOf = (episode, message) => episode.calls.filter((call) => call.message_index === message.message_index);
const callText = (call) => `${call.name ?? ""} ${call.arguments}`.trim();
const gradeOf = (episode) => episode.grades[0] ?? {};
const versioned = (row) => `${row.reward_name}@${row.reward_version.slice(0, 6)}`;

function tokensOf({ sampled_ids, logprobs, tokens }) {
  const token = (id, index) => {
    const logprob = logprobs[index];
    const style = `background: color-mix(in srgb, var(--c1) ${Math.round(60 * (1 - Math.exp(logprob ?? 0)))}%, transparent)`;
    const text = tokens?.[index] ?? `[${id}]`;
    return make("span", { class: "token", style, title: `token ${id}: ${number(logprob)}` }, text, logprob < NOTABLE_LOGPROB && make("sub", {}, logprob.toFixed(2)));
  };
  const total = logprobs.length ? `, with a log-probability of ${number(logprobs.reduce((sum, logprob) => sum + logprob))} in all` : "";
  return make("details", {}, make("summary", {}, counted(sampled_ids.length, "token"), total), make("pre", {}, sampled_ids.map(token)));
}

/** `show` gives the nodes for each of its texts. */
function messageCard(episode, message, show) {
  const isPolicys = message.role === "assistant";
  const turn = isPolicys && episode.turns?.find((turn) => turn.turn === message.turn && turn.sampled_ids.length);
  return make(
    "section",
    { class: `card message ${message.role}` },
    make("div", { class: "quiet" }, message.role, isPolicys && message.turn != null && `, turn ${message.turn}`),
    message.reasoning && make("pre", { class: "thought" }, show(message.reasoning)),
    message.content && make("pre", { class: "content" }, show(message.content)),
    callsOf(episode, message).map((call) => make("pre", { class: "call" }, "→ ", show(callText(call)), call.status !== "ok" && make("b", { class: "bad" }, ` ${call.status}`))),
    turn && tokensOf(turn),
  );
}

/** It stays in view. The prompt is the episode's own, which another of its group need not share. */
function taskCard(episode) {
  const firstTurn = episode.messages.findIndex((message) => message.role === "assistant");
  const prompt = episode.messages.slice(0, firstTurn < 0 ? undefined : firstTurn).findLast((message) => message.role === "user")?.content;
  const text = (value) => value != null && make("pre", {}, value);
  return make("section", { class: "card task", tabindex: 0, "aria-label": "The task" }, facts([["Expected", text(episode.task?.expected)], ["Prompt", text(prompt ?? episode.task?.prompt)]]));
}

function factsCard(episode) {
  const { run_id, task_id, group_id, split, step, policy_version, stop_reason, error, file, line } = episode.facts;
  const fate = (batch) => (batch.excluded_reason ? `left out of step ${batch.step}: ${batch.excluded_reason}` : `trained on in step ${batch.step}`);
  return make("section", { class: "card" }, facts([
    ["Reward", make("b", {}, number(gradeOf(episode).reward))],
    ["Evaluation", verdict(gradeOf(episode))],
    ["Ended", [stop_reason, error && `: ${error}`]],
    ["Run", [link("run", { name: run_id }, run_id), step != null && `, step ${step}`, split && `, ${split}`]],
    ["Task", [task_id, episode.task?.family && ` (${episode.task.family})`]],
    ["Group", link("rollouts", { run: run_id, group: group_id }, group_id)],
    ["Policy", policy_version],
    ["From", file && `${file}${line == null ? "" : `, line ${line}`}`],
    ["Training", episode.batches.length > 0 && episode.batches.map(fate).join("; ")],
  ]));
}

function scoresCard(episode) {
  const reward = (row) => {
    const parts = Object.entries(JSON.parse(row.components ?? "{}")).map(([name, value]) => `${name} ${typeof value === "object" ? JSON.stringify(value) : number(value)}`);
    const advantages = episode.advantages.filter((other) => versioned(other) === versioned(row));
    return make("div", {}, make("h3", {}, `${row.kind === "training" ? "Reward" : "Evaluation"} ${versioned(row)}`), facts([
      ["Score", row.reward == null ? `none (${row.missing_reason})` : String(Number(row.reward.toPrecision(10)))],
      ["Parts", parts.length > 0 && parts.join(" · ")],
      ["By turn", row.turn_rewards?.map(number).join(", ")],
      ["Advantage", advantages.length > 0 && advantages.map(({ advantage, method, turn }) => `${number(advantage)} (${method}${turn == null ? "" : `, turn ${turn}`})`).join(", ")],
    ]));
  };
  // A reason belongs to a scorer, which several versions of a reward may share.
  const reasons = episode.reasons.filter(({ reason }) => reason).map(({ reward_name, scorer_version, reason }) => [`${reward_name}, scorer ${scorer_version.slice(0, 6)}`, reason]);
  return make("section", { class: "card scores" }, episode.rewards.length ? episode.rewards.map(reward) : "It has no score.", reasons.length > 0 && make("div", {}, make("h3", {}, "Reasons"), facts(reasons)));
}

function markButtons(episode) {
  const isRight = isMarkedRight(episode);
  if (!isLive) return isRight != null && make("p", {}, `Marked ${isRight ? "right" : "wrong"}.`);
  const problem = make("span", { class: "bad", role: "alert" });
  const button = (value, words) => {
    const mark = () => ask({ ask: "mark", id: episode.rollout_id, is_right: isRight === value ? null : value });
    const onclick = () => mark().then(() => render({ isInPlace: true }), (error) => (problem.textContent = `Not stored: ${error.message}`));
    return make("button", { id: `mark ${words}`, "aria-pressed": String(isRight === value), onclick }, words);
  };
  return make("div", { class: "controls", role: "group", "aria-label": "Your mark" }, button(true, "Right"), button(false, "Wrong"), make("span", { class: "quiet" }, isRight == null ? "Is it right? Your mark goes into the store." : "Your mark is stored. Press it again to take it back."), problem);
}

async function groupTable(episode) {
  const { rows, total } = await source.rollouts({ run: episode.facts.run_id, group: episode.facts.group_id, sort: "rollout_id", ascending: true });
  const row = (other) => {
    const isThis = other.rollout_id === episode.rollout_id;
    const action = isThis ? make("b", { class: "current" }, "this one") : link("compare", { a: episode.rollout_id, b: other.rollout_id }, "compare");
    return [whole(episodeLink(other.rollout_id)), whole(action), number(other.reward), verdict(other), longText(other.preview)];
  };
  const size = rows[0]?.group_size ?? total;
  return size > 1 && [
    make("h2", {}, "Its group"),
    table("Its group", ["Rollout", "", "Reward", "Evaluation", "Final reply, to 100 characters"], rows.map(row)),
    size > rows.length && quiet(`These are ${rows.length} of its ${count(size)}.`),
  ];
}

async function episodeView(params) {
  const episode = await source.episode(params.get("id"));
  const folded = (words, text) => text && text !== "{}" && make("details", {}, make("summary", {}, words), make("pre", { class: "card" }, text));
  const other = make("input", { id: "other", size: 44, required: "" });
  const compare = (event) => (event.preventDefault(), go("compare", { a: episode.rollout_id, b: other.value.trim() }));
  return [
    heading(episode.rollout_id),
    params.has("example") && notice(`This is an example of the finding \`${params.get("example")}\`.`),
    make("div", { class: "pair" }, factsCard(episode), scoresCard(episode)),
    markButtons(episode),
    make("h2", {}, "Transcript"),
    make("div", { id: "transcript" }, taskCard(episode), episode.messages.map((message) => messageCard(episode, message, (text) => marked(text, params.get("search"))))),
    !isLive && quiet(prose("A report leaves out the log-probabilities of tokens; `rollbook ui` has them.")),
    folded("The final state", episode.facts.final_state),
    folded("The task's columns", episode.task?.input),
    folded("What else its file says", episode.facts.metadata),
    await groupTable(episode),
    make("form", { class: "controls", onsubmit: compare }, field("Compare with any rollout, by its id", other), make("button", {}, "Compare")),
  ];
}

const textsOf = (episode, message) => [message.reasoning, message.content, ...callsOf(episode, message).map(callText)].filter(Boolean);

/** Marks each text from where it departs from its like among `others`. */
function markDeparture(others) {
  const left = [...others];
  return (text) => {
    const other = [...(left.shift() ?? "")];
    const characters = [...text];
    const at = characters.findIndex((character, index) => character !== other[index]);
    return at < 0 ? text : [characters.slice(0, at).join(""), make("mark", {}, characters.slice(at).join(""))];
  };
}

async function compareView(params) {
  const pair = await Promise.all(["a", "b"].map((name) => source.episode(params.get(name))));
  const [first, second] = pair;
  const key = (episode, index) => episode.messages[index] && JSON.stringify([episode.messages[index].role, textsOf(episode, episode.messages[index])]);
  let shared = 0;
  while (key(first, shared) && key(first, shared) === key(second, shared)) shared += 1;
  const plain = (text) => text;
  const column = (episode, side) => {
    const other = pair[1 - side];
    const departure = markDeparture(other.messages[shared] ? textsOf(other, other.messages[shared]) : []);
    const rest = episode.messages.slice(shared).map((message, index) => messageCard(episode, message, index ? plain : departure));
    const head = make("p", {}, link("episode", { id: episode.rollout_id }, episode.rollout_id), make("br"), `reward ${number(gradeOf(episode).reward)} · `, verdict(gradeOf(episode)), ` · ${episode.facts.stop_reason}`);
    return make("div", { class: "side" }, head, taskCard(episode), rest.length ? rest : quiet("It has no further message."));
  };
  const common = first.messages.slice(0, shared).map((message) => messageCard(first, message, plain));
  return [
    heading("Two rollouts, from where they diverge"),
    shared ? make("details", { id: "shared" }, make("summary", {}, `They share ${counted(shared, "message")}`), common) : make("p", { id: "shared" }, "They differ from their first message."),
    make("div", { class: "pair" }, pair.map(column)),
  ];
}
