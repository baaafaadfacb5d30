// The user's choice of what to compare a task with, and the sections that follow from it.

import { comparable, differences } from "./differences.js";
import { card, el, muted, swatch } from "./dom.js";
import { lookAgain } from "./frame.js";
import { taskLink } from "./origins.js";
import { candidates, contentOfPeer, indexes, linkToPeer } from "./peers.js";
import { describeSweep, sweep } from "./sweep.js";

const INDEXES = "indexes";

// Whether to draw a task's curves, by task id. It holds only the choices that the user has made.
const drawing = new Map();
let beside = null;

function overlayChoice(choices) {
  const box = ({ id, label, tone, on }) => {
    const change = ({ target }) => {
      drawing.set(id, target.checked);
      lookAgain();
    };
    return el(
      "label",
      {},
      el("input", { type: "checkbox", checked: on && "checked", change }),
      tone && swatch(tone),
      label,
    );
  };
  return choices.length > 0 && el("div", { class: "row key" }, "Lay over these curves:", choices.map(box));
}

function lacking(peer, content) {
  if (content === undefined) return "Waiting for Airflow to give out that task…";
  return peer?.version
    ? "The champion's task has run again, is deleted or is hidden from you, and its promotion kept no copy of it."
    : "Airflow no longer has that task instance, or you may not see it.";
}

function changes(choices, chosen, link, before, now, why) {
  if (!chosen) return null;
  const change = ({ target }) => {
    beside = target.value;
    lookAgain();
  };
  const options = choices.map(({ id, label }) =>
    el("option", { value: id, selected: id === chosen && "selected" }, label),
  );
  const select = el("select", { "aria-label": "Compare with", change }, options);
  const heading = el("div", { class: "row" }, el("h2", {}, "What changed since"), select, taskLink(link));
  return card(null, heading, before ? differences(before, now) : muted(why));
}

/** The curves to lay over the task's own, and sections as `keepShowing` takes them. */
export function comparison(task) {
  const peers = candidates(task);
  const all = indexes(task);
  const mapped = all?.tasks.length > 1 ? describeSweep(task, all) : null;
  // A sweep already has several curves, so no other run's are drawn by default. That must not wait for the indexes to
  // load, or a box would change by itself under the user's hand.
  const isSweep = task.instance.map_index >= 0;
  const choices = peers.map((one, at) => ({
    ...one,
    tone: `earlier other-${isSweep ? 11 - (at % 12) : at % 12}`,
    on: drawing.get(one.id) ?? (one.usual && !isSweep),
  }));
  if (mapped) choices.unshift({ id: INDEXES, label: "The other indexes", on: drawing.get(INDEXES) ?? true });
  const offered = task.progress?.curves ? choices : [];
  const overlays = offered
    .filter(({ on }) => on)
    .flatMap((one) =>
      one.id === INDEXES
        ? mapped.overlays
        : { label: one.label, tone: one.tone, curves: contentOfPeer(one)?.progress?.curves },
    );
  const chosen = peers.find(({ id }) => id === beside) ?? peers.find(({ usual }) => usual) ?? peers[0];
  const before = chosen && task.facts && contentOfPeer(chosen);
  return {
    overlays,
    choice: [overlayChoice, offered.map(({ id, label, tone, on }) => ({ id, label, tone, on }))],
    sweep: [(table) => table && sweep(table), mapped?.table],
    changes: [
      changes,
      peers.map(({ id, label }) => ({ id, label })),
      task.facts && chosen?.id,
      chosen && linkToPeer(chosen),
      before && comparable(before),
      comparable(task),
      lacking(chosen, before),
    ],
  };
}
