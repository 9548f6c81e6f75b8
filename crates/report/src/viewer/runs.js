// The overview of all runs, and one run's findings, curves and behaviours.

const FIRST_BEHAVIOURS = 8;

const isGrave = (finding) => finding.severity === "warning" || finding.severity === "gate";

/** Runs that need a look come first. */
function urgency(run) {
  if (run.damage) return Infinity;
  const hasGaps = !run.is_diagnosed || run.totals.unaudited > 0 || run.totals.unscored > 0;
  return 4 * run.findings.some(isGrave) + 2 * (run.totals.paid_failures > 0) + hasGaps;
}

function successOf({ milestones, totals }) {
  if (!milestones.length) return totals.rate == null ? quiet("not measured") : [whole(interval(totals)), quiet(totals.unaudited ? `of the ${counted(totals.rollouts - totals.unaudited, "rollout")} with an evaluation` : "of all rollouts")];
  const { role, val, test } = milestones.at(-1);
  const before = milestones.at(-2);
  const split = test ? "test" : "val";
  return [whole(interval(test ?? val)), quiet(`${role}, on ${split}`, before?.[split] && `; ${before.role} had ${percent(before[split].rate)}%`)];
}

/** What is known to be wrong. A paid failure counts, whether or not a rule has explained it. */
function troubleOf(run) {
  const grave = run.findings.filter(isGrave).map((finding) => finding.rule);
  const paid = run.totals.paid_failures;
  const notes = run.findings.length - grave.length;
  return [
    grave.length > 0 && make("p", { class: "bad" }, grave.join(", ")),
    paid > 0 && make("p", {}, link("rollouts", { run: run.name, verdict: "paid_failure" }, counted(paid, "paid failure"))),
    !grave.length && !paid && run.is_diagnosed && make("p", {}, run.totals.unscored === run.totals.rollouts ? "no reward to audit" : "no warning"),
    notes > 0 && quiet(counted(notes, "note")),
  ];
}

function gapsOf({ name, totals, is_diagnosed }) {
  const gap = (amount, verdict, words) => amount > 0 && make("p", {}, link("rollouts", { run: name, verdict }, `${count(amount)} ${words}`));
  const gaps = [!is_diagnosed && make("p", {}, "never diagnosed"), gap(totals.unaudited, "unevaluated", "with no evaluation"), gap(totals.unscored, "unscored", "with no reward")];
  return gaps.some(Boolean) ? gaps : quiet("none");
}

async function overviewView() {
  const runs = (await source.overview()).toSorted((a, b) => urgency(b) - urgency(a));
  if (!runs.length) return [heading("Runs"), make("p", {}, "The store has no runs yet. They will appear here.")];
  const row = (run) => {
    if (run.damage) return [run.name, longText(make("span", { class: "bad" }, "It cannot be read: "), run.damage), "", "", "", ""];
    const name = [make("p", {}, whole(link("run", { name: run.name }, make("b", {}, run.name)))), run.origin && quiet(`forked from ${run.origin}`)];
    const rollouts = make("p", {}, link("rollouts", { run: run.name }, count(run.totals.rollouts)));
    return [name, troubleOf(run), make("p", {}, successOf(run)), gapsOf(run), rollouts, make("p", {}, longText(prose(run.state)))];
  };
  return [
    heading("Runs"),
    table("Runs", ["Run", "Findings", "Success, with its 95% interval", "Rollouts not audited", "Rollouts", "State"], runs.map(row)),
    quiet("Those that need a look come first. A paid failure is a rollout that the evaluation fails, and that earns what a success does."),
  ];
}

function findingCard(finding) {
  const evidence = Object.entries(finding.evidence).filter(([, value]) => value != null && typeof value !== "object");
  return make(
    "section",
    { class: `card finding ${finding.severity}` },
    make("h3", {}, finding.rule, make("span", { class: "quiet" }, ` ${finding.severity}${finding.step ? `, from step ${finding.step}` : ""}`)),
    make("p", {}, prose(finding.summary)),
    make("p", {}, prose(finding.advice)),
    evidence.length > 0 && quiet(evidence.map(([name, value]) => `${name.replaceAll("_", " ")}: ${number(value)}`).join(" · ")),
    finding.examples.length > 0 && make("p", { class: "links" }, "Examples:", finding.examples.map((id) => episodeLink(id, { example: finding.rule }))),
  );
}

function behaviourTable({ summary, details }) {
  const row = (behaviour) => {
    const name = behaviourName(behaviour);
    const examples = JSON.parse(behaviour.example_rollouts).filter((id) => isLive || Object.hasOwn(source.run(summary.name).episodes, id));
    return [
      longText(prose(name)),
      isLive ? link("rollouts", { run: summary.name, behaviour: name }, count(behaviour.rollouts)) : [count(behaviour.rollouts), " ", examples.length > 0 && link("episode", { id: examples[0] }, "example")],
      whole(link("charts", { run: summary.name, metric: BEHAVIOUR + name }, `${percent(behaviour.rate_before)}% to ${percent(behaviour.rate_now)}%`)),
      number(behaviour.reward_push),
      number(behaviour.evaluation_push),
    ];
  };
  const headers = ["What the policy does", "Rollouts", "Rate, early to late", "The reward's push", "The evaluation's push"];
  const rows = details.behaviours.map(row);
  const rest = rows.slice(FIRST_BEHAVIOURS);
  return [
    table("Behaviours", headers, rows.slice(0, FIRST_BEHAVIOURS)),
    rest.length > 0 && make("details", {}, make("summary", {}, `${rest.length} more`), table("More behaviours", headers, rest)),
    quiet(prose("These are the most notable. The view `current_behaviours` has the rest.")),
  ];
}

async function runView(params) {
  const run = await source.run(params.get("name"));
  const { summary, details } = run;
  const name = summary.name;
  const of = (names) => Object.entries(names).map(([words, metric]) => lineOf(run, metric, words));
  const under = (prefix) => Object.keys(details.series).filter((metric) => metric.startsWith(prefix)).slice(0, 6).map((metric) => lineOf(run, metric, metric.slice(prefix.length)));
  const paid = summary.totals.paid_failures;
  const charts = [
    chart("Reward and success", of({ "training reward": "reward", "held-out success": "val/success_rate", "training success": "success" })),
    chart("Completion against correctness", of({ completed: "completed", "right, if completed": "success_if_completed" })),
    chart("Groups", of({ dead: "dead", "failure ranked above a success": "inverted" })),
    chart("Rollouts that were cut short", of({ "out of tokens": "truncated", "out of turns": "out_of_turns", failed: "failed" })),
    chart("Staleness, in steps", of({ mean: "training/staleness/mean", most: "training/staleness/max" })),
    chart("Entropy, in nats", of({ entropy: "training/entropy" })),
    chart("Reward components", under("rollout/reward/components/")),
    chart("Reward versions", under("version/")),
    chart("Accuracy by field", under("rollout/field_accuracy/")),
    chart("Calls per rollout", under("rollout/tool_calls/")),
  ];
  return [
    heading(name),
    make("p", { class: "state" }, prose(summary.state), summary.origin && `. Forked from ${summary.origin}, whose curves it continues.`),
    make("p", { class: "links" }, link("rollouts", { run: name }, counted(summary.totals.rollouts, "rollout")), link("charts", { run: name }, "Chart any metric"), isLive && link("reward", { run: name }, "Try another reward")),
    make("h2", {}, "Findings"),
    details.findings.map(findingCard),
    paid > 0 && make("p", { class: "card notice" }, link("rollouts", { run: name, verdict: "paid_failure" }, counted(paid, "rollout")), " failed the evaluation, and earned what a success does."),
    !details.findings.length && summary.is_diagnosed && make("p", {}, "No rule found anything", paid ? " that explains them." : " wrong."),
    details.coverage.map((line) => quiet(prose(line))),
    make("h2", {}, "Curves"),
    make("div", { class: "charts" }, charts),
    details.behaviours.length > 0 && [make("h2", {}, "Behaviours"), quiet("A push above 0 means that, within a group, rollouts with the behaviour score higher."), behaviourTable(run)],
  ];
}
