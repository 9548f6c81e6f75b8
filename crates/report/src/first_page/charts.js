"use strict";

/** An element. Children that are strings become text, and never markup. */
function make(tag, attributes = {}, ...children) {
  const isDrawn = ["svg", "line", "text", "path", "circle", "title"].includes(tag);
  const node = isDrawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  Object.entries(attributes).forEach(([name, value]) => node.setAttribute(name, value));
  node.append(...children.flat().filter((child) => child != null));
  return node;
}

const number = (value) => (typeof value === "number" ? String(Number(value.toPrecision(3))) : String(value ?? "none"));

/** Round values that cover `low` to `high`. */
function ticks(low, high, least = 0) {
  const rough = (high - low || 1) / 4;
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = Math.max(least, [1, 2, 2.5, 5, 10].map((factor) => factor * power).find((own) => own >= rough && (!least || own % 1 === 0)));
  const [first, last] = [Math.floor(low / gap + 1e-9), Math.ceil(high / gap - 1e-9)];
  return Array.from({ length: Math.max(last - first, 1) + 1 }, (_, index) => (first + index) * gap);
}

/** Each series has a `name` and `points` of [step, value], perhaps followed by the ends of an interval. */
function chart(title, series) {
  const shown = series.map((own, index) => ({ ...own, colour: `var(--c${index % 6})` })).filter((own) => own.points?.length);
  if (!shown.length) return null;
  const points = shown.flatMap((own) => own.points);
  const range = (values) => values.reduce(([low, high], value) => [Math.min(low, value), Math.max(high, value)], [0, 0]);
  const [xs, ys] = [ticks(...range(points.map((point) => point[0])), 1), ticks(...range(points.flatMap((point) => point.slice(1))))];
  const scale = (marks, from, to) => (value) => from + ((to - from) * (value - marks[0])) / (marks.at(-1) - marks[0]);
  const [x, y] = [scale(xs, 40, 388), scale(ys, 172, 10)];
  const drawing = make(
    "svg",
    { viewBox: "0 0 400 206", role: "img", "aria-label": title },
    ys.map((mark) => make("line", { x1: 40, x2: 388, y1: y(mark), y2: y(mark), stroke: "var(--line)" })),
    ys.map((mark) => make("text", { x: 34, y: y(mark) + 4, "text-anchor": "end" }, number(mark))),
    xs.map((mark) => make("text", { x: x(mark), y: 188, "text-anchor": "middle" }, String(mark))),
    make("text", { x: 214, y: 203, "text-anchor": "middle" }, "step"),
  );
  for (const { name, points, colour } of shown) {
    const line = points.map(([step, value], index) => `${index ? "L" : "M"}${x(step)} ${y(value)}`).join("");
    drawing.append(make("path", { d: line, fill: "none", stroke: colour, "stroke-width": 1.75 }));
    for (const [step, value, low, high] of points.length <= 120 ? points : []) {
      const interval = low == null ? "" : ` (${number(low)} to ${number(high)})`;
      if (interval) drawing.append(make("line", { x1: x(step), x2: x(step), y1: y(low), y2: y(high), stroke: colour, "stroke-width": 1.5 }));
      const label = make("title", {}, `${name}, step ${step}: ${number(value)}${interval}`);
      drawing.append(make("circle", { cx: x(step), cy: y(value), r: interval ? 3.5 : 2, fill: colour }, label));
    }
  }
  const legend = shown.map(({ name, colour }) => make("span", {}, make("b", { style: `color: ${colour}` }, "● "), name));
  return make("div", { class: "card" }, make("h3", {}, title), make("div", { class: "legend" }, legend), drawing);
}
