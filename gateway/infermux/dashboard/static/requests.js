// The page of recent requests.

import { byId, patch } from "./dom.js";
import { failed, requestRows } from "./request-rows.js";
import { runningRows } from "./running.js";
import { data } from "./store.js";

export const needs = ["requests", "running", "models"];

const KINDS = { all: () => true, failed, rerouted: (request) => request.rerouted, missed: (request) => request.cache_miss };
const SEARCHED = ["id", "api", "key", "asked", "model", "variant", "engine", "device", "outcome", "message"];
let shown;

export function draw() {
  byId("running").hidden = !data.running?.length;
  if (data.running) patch(byId("running"), runningRows());
  if (!byId("request-pause").checked) shown = data.requests;
  if (!shown) return;
  const words = byId("request-filter").value.toLowerCase().split(/\s+/);
  const found = shown.filter(KINDS[byId("request-kind").value]).filter((request) => {
    const text = SEARCHED.map((field) => request[field]).join(" ").toLowerCase();
    return words.every((word) => text.includes(word));
  });
  patch(byId("request-list"), requestRows(found, shown.length ? "No recent request matches." : undefined));
}

byId("view-requests").oninput = draw;
