// What the tab of a promotion or a rollback shows.

import { card, copyable, el, facts, muted, notice } from "./dom.js";
import { checks } from "./evidence.js";
import { origins } from "./origins.js";

export const LIFT = "To lift it, run a promotion with release_hold=True.";

/** `current` is the alias's version in use, if that can be told. */
function today(version, current) {
  if (!current) return muted("Airflow cannot tell just now which version is in use. “rayxla models” can.");
  if (current.version === version) return el("p", {}, "This version is still in use.");
  const back = current.returned_to ? `, a return to version ${current.returned_to}` : "";
  return [
    el("p", {}, `Version ${current.version} is in use${back}.`),
    facts([
      ["Checkpoint", copyable(current.checkpoint_uri)],
      ["From", origins(current)],
    ]),
  ];
}

function hold(move, current) {
  if (current ? !current.hold : !move?.hold)
    return move?.hold && muted("The alias was on hold then. That has been lifted.");
  return notice(
    "warn",
    "The alias is on hold",
    el("p", {}, `Nothing is promoted, and a rollback keeps the hold. ${LIFT}`),
  );
}

const aliasOf = (record) => record?.model_name && `${record.model_name}@${record.alias}`;

function rejected(rejection, decision, current) {
  const { candidate, champion } = decision ?? {};
  const models = facts([
    ["Alias", aliasOf(decision)],
    ["Candidate", copyable(candidate?.checkpoint_uri)],
    ["From", origins(candidate)],
    [`Champion, version ${champion?.version}`, copyable(champion?.checkpoint_uri)],
    ["Champion from", origins(champion)],
  ]);
  return [
    notice("warn", "The alias did not move", el("p", {}, rejection)),
    models && card("Models", models),
    checks(decision?.comparisons, decision?.comparisons_uri),
    champion && current !== undefined && card("Now", today(null, current)),
  ];
}

/** `move` is the version that the task wrote. A task of format 1 has only its `result`. */
export function aliasMove({ result, move, decision, comparison, rejection }, current) {
  if (rejection) return rejected(rejection, decision, current);
  if (!result) return null;
  const then = facts([
    ["Alias", aliasOf(move)],
    ["Moved to", copyable(result.checkpoint_uri)],
    ["From", origins(move)],
    ["Replaced", copyable(result.previous_checkpoint_uri)],
    ["Replaced one from", origins(decision?.champion)],
  ]);
  const back = move?.returned_to && el("p", {}, `It returned to version ${move.returned_to}.`);
  return [
    hold(move, current),
    card(`Version ${result.version}`, back, comparison && el("p", {}, comparison), then),
    checks(move?.comparisons, move?.comparisons_uri),
    current !== undefined && card("Now", today(result.version, current)),
  ];
}
