// A chart of lines over steps. Its legend gives every line's value at one step, which the pointer or the arrow keys choose.

/** Lines that coincide can still be told apart by these. */
const DASHES = ["none", "7 3", "2 3", "9 3 2 3"];
const PLOT = { width: 400, height: 190, left: 44, right: 390, top: 8, bottom: 166 };
const MAX_DOTS = 60;

/** Round values that cover `low` to `high`. */
function ticks(low, high, least = 0) {
  const rough = (high - low || 1) / 4;
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = Math.max(least, [1, 2, 2.5, 5, 10].map((factor) => factor * power).find((gap) => gap >= rough && (!least || gap % 1 === 0)) ?? 0);
  const first = Math.floor(low / gap + 1e-9);
  const last = Math.ceil(high / gap - 1e-9);
  return Array.from({ length: Math.max(last - first, 1) + 1 }, (_, index) => (first + index) * gap);
}

const spanOf = (values) => values.reduce(([low, high], value) => [Math.min(low, value), Math.max(high, value)], [0, 0]);
const scale = (marks, from, to) => (value) => from + ((to - from) * (value - marks[0])) / (marks.at(-1) - marks[0]);
const nearest = (items, distance) => items.reduce((best, item) => (distance(item) < distance(best) ? item : best));

function drawLine({ points, stroke }, x, y) {
  const path = points.map(([step, value], index) => `${index ? "L" : "M"}${x(step).toFixed(1)} ${y(value).toFixed(1)}`).join("");
  const marks = points.length > MAX_DOTS ? [] : points.map(([step, value, low, high]) => [
    low != null && make("line", { x1: x(step), x2: x(step), y1: y(low), y2: y(high), stroke: stroke.stroke }),
    make("circle", { cx: x(step), cy: y(value), r: low == null ? 1.8 : 3, fill: stroke.stroke }),
  ]);
  return [make("path", { d: path, fill: "none", ...stroke }), marks];
}

function legendRow({ name, stroke, byStep, rolloutsAt }, step) {
  const [, value, low, high] = byStep.get(step) ?? [];
  const words = low == null ? number(value) : `${number(value)} (${number(low)} to ${number(high)})`;
  const sample = make("svg", { width: 24, height: 8, "aria-hidden": "true" }, make("line", { x1: 0, x2: 24, y1: 4, y2: 4, ...stroke }));
  const reading = value == null ? make("span", { class: "quiet" }, "no value") : link("rollouts", rolloutsAt(step), words);
  return [sample, make("span", {}, name), make("span", { class: "reading" }, reading)];
}

/** A line has a `name`, `points` of [step, value] with perhaps an interval's ends, and `rolloutsAt`, which lists a step's rollouts. */
function chart(title, allLines) {
  const strokeOf = (index) => ({ stroke: `var(--c${index % 6})`, "stroke-width": 1.75, "stroke-dasharray": DASHES[index % DASHES.length] });
  const styled = allLines.map((line, index) => ({ ...line, stroke: strokeOf(index) })).filter((line) => line.points.length);
  const lines = styled.map((line) => ({ ...line, byStep: new Map(line.points.map((point) => [point[0], point])) }));
  if (!lines.length) return null;
  const points = lines.flatMap((line) => line.points);
  const steps = [...new Set(points.map(([step]) => step))].sort((a, b) => a - b);
  const xs = ticks(...spanOf(steps), 1);
  const ys = ticks(...spanOf(points.flatMap((point) => point.slice(1).filter((value) => value != null))));
  const x = scale(xs, PLOT.left, PLOT.right);
  const y = scale(ys, PLOT.bottom, PLOT.top);

  const cursor = make("line", { y1: PLOT.top, y2: PLOT.bottom, stroke: "var(--quiet)" });
  const stepLabel = make("div", { class: "quiet step", "aria-live": "polite" });
  const legend = make("div", { class: "legend" });
  let place = 0;
  function choose(index) {
    place = Math.max(0, Math.min(steps.length - 1, index));
    ["x1", "x2"].forEach((end) => cursor.setAttribute(end, x(steps[place])));
    stepLabel.textContent = `At step ${steps[place]}:`;
    fill(legend, lines.map((line) => legendRow(line, steps[place])));
  }
  const within = (event) => new DOMPoint(event.clientX, event.clientY).matrixTransform(plot.getScreenCTM().inverse());
  const point = (event) => choose(steps.indexOf(nearest(steps, (step) => Math.abs(x(step) - within(event).x))));
  function open(height) {
    const step = steps[place];
    const line = nearest(lines.filter((line) => line.byStep.has(step)), (line) => (height == null ? 0 : Math.abs(y(line.byStep.get(step)[1]) - height)));
    go("rollouts", line.rolloutsAt(step));
  }
  function press(event) {
    const index = { ArrowLeft: place - 1, ArrowRight: place + 1, Home: 0, End: Infinity }[event.key];
    if (index != null) event.preventDefault(), choose(index);
    if (event.key === "Enter") open();
  }
  const plot = make(
    "svg",
    {
      class: "plot",
      viewBox: `0 0 ${PLOT.width} ${PLOT.height}`,
      role: "application",
      tabindex: 0,
      "aria-label": `${title}. The arrow keys choose a step, and Enter lists its rollouts.`,
      onpointermove: point,
      onclick: (event) => (point(event), open(within(event).y)),
      onkeydown: press,
    },
    ys.map((mark) => make("line", { x1: PLOT.left, x2: PLOT.right, y1: y(mark), y2: y(mark), stroke: "var(--line)" })),
    ys.map((mark) => make("text", { x: PLOT.left - 6, y: y(mark) + 4, "text-anchor": "end" }, number(mark))),
    xs.map((mark) => make("text", { x: x(mark), y: PLOT.bottom + 16, "text-anchor": "middle" }, String(mark))),
    cursor,
    lines.map((line) => drawLine(line, x, y)),
  );
  choose(Infinity);
  return make("section", { class: "card chart" }, make("h3", {}, title), plot, stepLabel, legend);
}
