// The first page.

import "./adding.js";
import { drawActivity } from "./activity.js";
import { devices } from "./devices.js";
import { byId, patch } from "./dom.js";
import { drawModels } from "./models.js";
import { requestRows } from "./request-rows.js";
import { runningRows } from "./running.js";
import { data } from "./store.js";

export const needs = ["models", "devices", "remotes", "activity", "requests", "running"];

export function draw() {
  if (data.activity) drawActivity();
  if (data.devices && data.ps) patch(byId("devices"), devices());
  if (data.models && data.ps) drawModels();
  byId("in-progress").hidden = !data.running?.length;
  if (data.running) patch(byId("latest-running"), runningRows(5));
  if (data.requests) patch(byId("latest"), requestRows(data.requests.slice(0, 5)));
}
