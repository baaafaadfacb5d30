// Building blocks. Every string becomes a text node, so nothing that a job wrote is ever parsed as markup.

import { number } from "./format.js";

const shown = (child) => child !== null && child !== undefined && child !== false && child !== "";

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (shown(value)) node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter(shown));
  return node;
}

export const el = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const muted = (text) => el("p", { class: "muted" }, text);

export const badge = (text, tone = "") => el("span", { class: `badge ${tone}` }, text);

export const swatch = (tone) => el("span", { class: `swatch ${tone}` });

export const folded = (summary, ...content) => el("details", {}, el("summary", {}, summary), content);

export const card = (title, ...content) => el("section", { class: "card" }, title && el("h2", {}, title), content);

export const notice = (tone, title, ...content) =>
  el("section", { class: `notice ${tone}`, role: tone === "bad" ? "alert" : "status" }, el("h2", {}, title), content);

const filled = (pairs) => pairs.filter(([, value]) => shown(value));

/** Large values under small names. Pairs without a value are left out, here and in `facts`. */
export const figures = (pairs) =>
  filled(pairs).length > 0 &&
  el(
    "dl",
    { class: "figures" },
    filled(pairs).map(([name, value]) => el("div", {}, el("dt", {}, name), el("dd", {}, value))),
  );

export const metrics = (values) => figures(Object.entries(values ?? {}).map(([name, value]) => [name, number(value)]));

export const facts = (pairs) =>
  filled(pairs).length > 0 &&
  el("dl", { class: "facts" }, filled(pairs).map(([name, value]) => [el("dt", {}, name), el("dd", {}, value)]));

/** By default the last column takes the room that is left. The `layout` may be `even` or `plain` instead. */
export function table(headings, rows, layout = "wide-end") {
  const line = (tag, cells) => el("tr", {}, cells.map((cell) => el(tag, {}, cell)));
  const body = el("tbody", {}, rows.map((cells) => line("td", cells)));
  return el("div", { class: "scroll" }, el("table", { class: layout }, el("thead", {}, line("th", headings)), body));
}

/** `parts` are `[share of the width, class]`. */
export function bar(parts, attributes) {
  const pieces = parts.map(([share, tone]) => {
    const piece = el("div", { class: tone });
    piece.style.width = `${100 * Math.min(1, share)}%`;
    return piece;
  });
  return el("div", { class: "bar", ...attributes }, pieces);
}

async function toClipboard(text, node) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // Over plain HTTP there is no clipboard API.
    getSelection().selectAllChildren(node);
    return document.execCommand("copy");
  }
}

export function copyable(text) {
  if (!text) return null;
  const code = el("code", {}, text);
  const click = async () => {
    button.textContent = (await toClipboard(text, code)) ? "Copied" : "Selected";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
  const button = el("button", { type: "button", click }, "Copy");
  return el("span", { class: "copy" }, code, button);
}
