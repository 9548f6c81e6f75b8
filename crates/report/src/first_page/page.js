
const element = (id) => document.getElementById(id);
const runs = JSON.parse(element("data").textContent).runs;
const current = () => runs[element("run").selectedIndex];
const fill = (id, children) => element(id).replaceChildren(...children.filter(Boolean));

function heldOut(run) {
  const [rate, low, high] = ["", "_low", "_high"].map((end) => new Map(run.series[`val/success_rate${end}`]));
  return [...rate].map(([step, value]) => [step, value, low.get(step) ?? value, high.get(step) ?? value]);
}

/** What stands between backticks is set as code. */
const prose = (text) => text.split("`").map((part, index) => (index % 2 ? make("code", {}, part) : part));

function finding(own) {
  const evidence = Object.entries(own.evidence).filter(([, value]) => value != null);
  const examples = own.examples.map((id) => {
    const group = current().groups.find((group) => group.rollouts.some((rollout) => rollout.id === id));
    const link = make(group ? "button" : "span", {}, `${id} `);
    if (group) link.onclick = () => reveal(group);
    return link;
  });
  return make(
    "div",
    { class: `card ${own.severity}` },
    make("h3", {}, own.rule, make("span", { class: "quiet" }, ` ${own.severity}${own.step ? `, from step ${own.step}` : ""}`)),
    make("p", {}, prose(own.summary)),
    make("p", {}, prose(own.advice)),
    make("p", { class: "quiet" }, evidence.map(([name, value]) => `${name.replaceAll("_", " ")}: ${number(value)}`).join(" · ")),
    make("p", { class: "quiet" }, examples),
  );
}

function showRun() {
  const run = current();
  const of = (names) => Object.entries(names).map(([name, key]) => ({ name, points: run.series[key] }));
  const under = (prefix) => Object.keys(run.series).filter((key) => key.startsWith(prefix)).slice(0, 6).map((key) => ({ name: key.slice(prefix.length), points: run.series[key] }));
  element("state").textContent = run.state;
  fill("findings", [
    ...(run.findings.length ? run.findings.map(finding) : [make("p", {}, "No rule found anything wrong.")]),
    ...run.coverage.map((line) => make("p", {}, line)),
  ]);
  fill("charts", [
    chart("Reward and success", [...of({ "training reward": "reward" }), { name: "held-out success, 95%", points: heldOut(run) }, ...of({ "training success": "success" })]),
    chart("Completion against correctness", of({ completed: "completed", "right, if completed": "success_if_completed" })),
    chart("Groups", of({ dead: "dead", "failure ranked above a success": "inverted" })),
    chart("Rollouts that were cut short", of({ "out of tokens": "truncated", "out of turns": "out_of_turns", failed: "failed" })),
    chart("Staleness, in steps", of({ mean: "training/staleness/mean", most: "training/staleness/max" })),
    chart("Entropy, in nats", of({ entropy: "training/entropy" })),
    chart("Reward versions", under("version/")),
    chart("Accuracy by field", under("rollout/field_accuracy/")),
    chart("Calls per rollout", under("rollout/tool_calls/")),
  ]);
  listGroups();
}

function listGroups() {
  const [run, words] = [current(), element("search").value.toLowerCase()];
  const mentions = (rollout) => rollout.id.toLowerCase().includes(words) || rollout.messages.some((message) => message.text.toLowerCase().includes(words));
  const found = run.groups.filter((group) => (group.disagrees || !element("disagree").checked) && group.rollouts.some(mentions));
  fill("group", found.map((group) => make("option", { value: run.groups.indexOf(group) }, `${group.id}${group.disagrees ? " (disagrees)" : ""}`)));
  const sample = run.groups.length < run.group_count ? `This is a sample of ${run.groups.length} of ${run.group_count} groups, which favours disagreements, so search covers only those` : `These are all ${run.group_count} groups`;
  fill("sampled", prose(`${sample}. ${found.length} match. Long groups and messages are cut; \`rollbook show ID\` prints a whole rollout.`));
  showGroup();
}

/** What was said up to each of the policy's turns, and then that turn. The opening stands alone. */
function turns({ messages }) {
  const rows = [[]];
  for (const message of messages) {
    if (message.role === "assistant") rows.push([]);
    rows.at(-1).push(make("pre", { class: message.role }, message.role === "assistant" ? message.text : `${message.role}: ${message.text}`));
  }
  return rows;
}

function showGroup() {
  const group = current().groups[element("group").value];
  if (!group) return fill("rollouts", []);
  const columns = group.rollouts.map(turns);
  const head = ({ id, reward, success, stop_reason }) => {
    const verdict = success == null ? "not evaluated" : success ? "passed" : "failed";
    return make("th", { class: "card" }, make("b", {}, `reward ${number(reward)}`), " · ", make("b", { class: verdict }, verdict), make("div", { class: "quiet" }, `${stop_reason} · ${id}`));
  };
  const row = (turn) => make("tr", {}, columns.map((column) => make("td", column[turn] ? { class: "card" } : {}, column[turn])));
  const rows = Array.from({ length: Math.max(...columns.map((column) => column.length)) - 1 }, (_, turn) => row(turn + 1));
  fill("rollouts", [make("div", { class: "card" }, columns[0][0]), make("table", {}, make("tr", {}, group.rollouts.map(head)), rows)]);
}

function reveal(group) {
  [element("search").value, element("disagree").checked] = ["", false];
  listGroups();
  element("group").value = current().groups.indexOf(group);
  showGroup();
  element("viewer").scrollIntoView();
}

fill("run", runs.map((run) => make("option", {}, run.name)));
fill("compared", [
  chart("Training reward", runs.map((run) => ({ name: run.name, points: run.series.reward }))),
  chart("Held-out success, 95%", runs.map((run) => ({ name: run.name, points: heldOut(run) }))),
]);
element("runs").hidden = runs.length < 2;
element("run").onchange = showRun;
element("search").oninput = element("disagree").onchange = listGroups;
element("group").onchange = showGroup;
showRun();
