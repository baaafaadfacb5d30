// The history of each alias, from the asset events that promotions and rollbacks emit.

import { list, pageWithGaps } from "./api.js";

const PREFIX = "rayxla://models/";

// By asset id: the history as of the asset's latest event.
const known = new Map();

async function historyOf(asset, most) {
  const key = JSON.stringify([asset.last_asset_event, most]);
  if (known.get(asset.id)?.key !== key || known.get(asset.id).history.gaps) {
    const query = { asset_id: asset.id, order_by: "-timestamp" };
    // Airflow 3.3 answers 500 for any page with an event whose triggered run has no start date.
    const { items, more } = await list("assets/events", "asset_events", query, most, pageWithGaps);
    // A retried task announces its version again, and an event made by hand has no version at all.
    const events = items.filter((event) => Number.isInteger(event?.extra?.version) && event.extra.model_name);
    const distinct = new Map(events.map(({ extra }) => [`${extra.version} ${extra.created_at}`, extra]));
    const versions = [...distinct.values()].sort((one, other) => other.created_at - one.created_at);
    const gaps = items.filter((event) => !event).length;
    const outdated = items.slice(0, events.length ? items.indexOf(events[0]) : undefined).includes(null);
    const [model, name] = asset.uri.slice(PREFIX.length).split("/");
    const current = (!outdated && versions[0]) || null;
    known.set(asset.id, { key, history: { id: asset.id, model, name, current, versions, gaps, outdated, more } });
  }
  return known.get(asset.id).history;
}

/** The history of each alias whose asset URI starts with `under`. `events(id)` is how many events to read. */
export async function histories(events, under = "") {
  const query = { uri_pattern: PREFIX + under, only_active: false, order_by: "name" };
  const assets = (await list("assets", "assets", query)).items.filter(({ uri }) => uri.startsWith(PREFIX + under));
  const found = await Promise.all(assets.map((asset) => historyOf(asset, events(asset.id))));
  return found.filter(({ versions, gaps }) => versions.length || gaps);
}
