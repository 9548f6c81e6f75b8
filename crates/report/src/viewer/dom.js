"use strict";
// Elements, addresses and figures. Whatever comes from the store is set as text, and never as markup.

const DRAWN_TAGS = new Set(["svg", "line", "text", "path", "circle", "g"]);

/** An element. An attribute that is a function is a listener, and one that is null or false is left out. */
function make(tag, attributes = {}, ...children) {
  const node = DRAWN_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name.slice("on".length), value);
    else if (value != null && value !== false) node.setAttribute(name, value);
  }
  return fill(node, children);
}

function fill(node, children) {
  const fragment = document.createDocumentFragment();
  [children].flat(Infinity).forEach((child) => child != null && child !== false && fragment.append(child));
  node.replaceChildren(fragment);
  return node;
}

/** The address of a view. A list stands for a repeated parameter, and an empty value for none. */
function address(view, params = {}) {
  const pairs = Object.entries(params).flatMap(([name, values]) => [values].flat().map((value) => [name, value]));
  const query = new URLSearchParams(pairs.filter(([, value]) => value != null && value !== "")).toString();
  return `#/${view}${query && "?"}${query}`;
}

const go = (view, params) => (location.hash = address(view, params));
const link = (view, params, ...children) => make("a", { href: address(view, params) }, children);
const episodeLink = (id, params = {}) => link("episode", { id, ...params }, id.slice(id.indexOf("/") + 1));
const heading = (...children) => make("h1", { tabindex: -1 }, children);
const quiet = (...children) => make("p", { class: "quiet" }, children);
const notice = (text) => make("p", { class: "card notice" }, prose(text));
const whole = (...children) => make("span", { class: "whole" }, children);
const longText = (...children) => make("span", { class: "text" }, children);

const number = (value) => (typeof value !== "number" ? String(value ?? "none") : String(Number.isInteger(value) || Math.abs(value) >= 100 ? Math.round(value) : Number(value.toPrecision(3))));
const count = (value) => value.toLocaleString("en");
const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
const percent = (share) => (100 * share).toFixed(1);
const interval = ({ rate, low, high }) => `${percent(rate)}% (${percent(low)} to ${percent(high)})`;

/** What stands between backticks is set as code. */
const prose = (text) => text.split("`").map((part, index) => (index % 2 ? make("code", {}, part) : part));

/** `text`, with each place marked that has `word`, in any case. */
function marked(text, word) {
  if (!word?.trim()) return text;
  const pattern = new RegExp(`(${word.trim().replace(/[.*+?^${}()|[\]\\]/g, "\\$&")})`, "i");
  return text.split(pattern).map((part, index) => (index % 2 ? make("mark", {}, part) : part));
}

function table(label, headers, rows) {
  const head = make("tr", {}, headers.map((header) => make("th", { scope: "col" }, header)));
  const body = rows.map((cells) => make("tr", {}, cells.map((cell) => make("td", {}, cell))));
  return make("div", { class: "scroll", tabindex: 0, role: "region", "aria-label": label }, make("table", {}, make("thead", {}, head), make("tbody", {}, body)));
}

/** A list of names with their values, less those that have none. */
const facts = (pairs) => make("dl", {}, pairs.filter(([, value]) => value != null && value !== false).map(([name, value]) => [make("dt", {}, name), make("dd", {}, value)]));

const field = (label, control) => make("label", { class: "field" }, make("span", {}, label), control);

/** Each option is a value and its words. */
function choice(label, options, chosen, choose) {
  const items = options.map(([value, words]) => make("option", { value, selected: value === (chosen ?? "") && "" }, words));
  return field(label, make("select", { id: label, onchange: (event) => choose(event.target.value) }, items));
}

/** What the evaluation says of a rollout. */
function verdict({ success, is_overpaid }) {
  if (success == null) return make("span", { class: "whole quiet" }, "not evaluated");
  return make("b", { class: success ? "whole good" : "whole bad" }, success ? "passed" : is_overpaid ? "failed, and paid" : "failed");
}
