// The first page.

import { drawActivity } from "./activity.js";
import { devices } from "./devices.js";
import { byId, patch } from "./dom.js";
import { drawModels } from "./models.js";
import { requestRows } from "./request-rows.js";
import { data } from "./store.js";

export const needs = ["models", "devices", "activity", "requests"];

export function draw() {
  if (data.activity) drawActivity();
  if (data.devices && data.ps) patch(byId("devices"), devices());
  if (data.models && data.ps) drawModels();
  if (data.requests) patch(byId("latest"), requestRows(data.requests.slice(0, 5)));
}
