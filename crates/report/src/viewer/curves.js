// Any metric, reward component or behaviour, for the runs that one picks.

const BEHAVIOUR = "behaviour/";
const USUAL_METRICS = ["reward", "val/success_rate"];
const USUAL_RUN_COUNT = 6;

const behaviourName = ({ behaviour, scope }) => (scope ? `${behaviour} (${scope})` : behaviour);
const metricsOf = ({ details }) => [...Object.keys(details.series), ...details.behaviours.map((behaviour) => BEHAVIOUR + behaviourName(behaviour))];

/** Lists the rollouts behind a step. A fork's early steps are its ancestors', and its first may train on several of its parent's. */
function rolloutsOf({ summary, details }, step, split) {
  let run = summary.name;
  for (const ancestor of details.ancestors) {
    const reused = split === "train" && step === ancestor.step + 1 ? ancestor.reused_steps : [];
    if (reused.length) return { run: ancestor.run, step: Math.min(...reused), last_step: Math.max(...reused), split };
    if (step > ancestor.step) break;
    run = ancestor.run;
  }
  return { run, step, split };
}

function lineOf(run, metric, name) {
  const { series, behaviours } = run.details;
  const behaviour = behaviours.find((behaviour) => BEHAVIOUR + behaviourName(behaviour) === metric);
  if (behaviour) {
    const points = behaviour.steps.map((step, index) => [step, behaviour.rates[index]]);
    // In a long run, a point stands for all steps up to the next.
    const lastOf = (step) => (behaviour.steps.find((other) => other > step) ?? step + behaviour.steps[1] - behaviour.steps[0]) - 1;
    return { name, points, rolloutsAt: (step) => ({ run: run.summary.name, step, last_step: lastOf(step) > step ? lastOf(step) : null, split: "train", behaviour: behaviourName(behaviour) }) };
  }
  const pointsOf = (key) => (Object.hasOwn(series, key) ? series[key] : []);
  const lows = new Map(pointsOf(`${metric}_low`));
  const highs = new Map(pointsOf(`${metric}_high`));
  const split = metric.match(/^(val|test)[./]/)?.[1] ?? "train";
  const points = pointsOf(metric).map(([step, value]) => [step, value, lows.get(step), highs.get(step)]);
  return { name, points, rolloutsAt: (step) => rolloutsOf(run, step, split) };
}

async function chartsView(params) {
  const names = (await source.overview()).filter((run) => !run.damage).map((run) => run.name);
  const chosen = params.has("run") ? params.getAll("run") : names.slice(0, USUAL_RUN_COUNT);
  const metrics = params.has("metric") ? params.getAll("metric") : USUAL_METRICS;
  const runs = await Promise.all(chosen.map((name) => source.run(name)));
  const change = (changes) => go("charts", { run: chosen, metric: metrics, ...changes });

  const tick = (name) => {
    const others = chosen.filter((other) => other !== name);
    const onchange = (event) => change({ run: event.target.checked ? [...others, name] : others });
    return make("label", {}, make("input", { id: `run ${name}`, type: "checkbox", checked: chosen.includes(name) && "", disabled: !others.length && "", onchange }), ` ${name}`);
  };
  const offered = [...new Set(runs.flatMap(metricsOf))].filter((metric) => !metrics.includes(metric)).sort();
  const picker = make("select", { id: "Metric" }, offered.map((metric) => make("option", {}, metric)));
  const add = (event) => (event.preventDefault(), change({ metric: [...metrics, picker.value] }));
  const card = (metric) => {
    const drawn = chart(metric, runs.map((run) => lineOf(run, metric, run.summary.name))) ?? make("section", { class: "card" }, make("h3", {}, metric), quiet("None of these runs has it."));
    if (metrics.length > 1) drawn.append(quiet(link("charts", { run: chosen, metric: metrics.filter((other) => other !== metric) }, "Remove this chart")));
    return drawn;
  };
  return [
    heading("Charts"),
    make("div", { class: "controls", role: "group", "aria-label": "Runs" }, names.map(tick)),
    make("form", { class: "controls", onsubmit: add }, field("Metric, reward component or behaviour", picker), make("button", { id: "add" }, "Add a chart")),
    make("div", { class: "charts large" }, metrics.map(card)),
    quiet("Point at a chart, or use the arrow keys on it, to read a step. A value leads to its rollouts."),
  ];
}
