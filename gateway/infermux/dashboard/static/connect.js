// The page of settings that point an agent or a client at the gateway.

import { call } from "./api.js";
import { byId, options, patch, prose } from "./dom.js";
import { copy } from "./feedback.js";
import { count } from "./format.js";
import { data } from "./store.js";

export const needs = ["models"];

// All that the scripts depend on, as it was when they were last asked for.
let asked = "";
let scripts = {};

export function draw() {
  if (!data.models) return;
  const named = new Map(data.models.models.flatMap((model) => [model, ...model.presets].map(({ name }) => [name, model])));
  patch(byId("client-model"), options([...named.keys()]));
  const model = byId("client-model").value;
  const variants = named.get(model)?.variants ?? [];
  const operations = [...new Set(variants.flatMap((variant) => variant.operations))];
  const window = Math.max(0, ...variants.map((variant) => variant.context ?? 0));
  const chats = Boolean(model) && (!operations.length || operations.includes("generate"));
  const typed = byId("client-window");
  typed.parentElement.hidden = !chats || window > 0;
  patch(byId("client-facts"), model ? facts(operations, chats, window) : "The config has no models yet.");
  const context = (typed.checkValidity() && typed.valueAsNumber) || null;
  const wanted = JSON.stringify([model, data.ps?.edition, operations, window, context]);
  if (model && wanted !== asked) ask(model, context, (asked = wanted));
  const own = Object.hasOwn(scripts, model) ? scripts[model] : null;
  if (own) patch(byId("client"), options(Object.keys(own)));
  patch(byId("script"), own?.[byId("client").value] ?? "");
}

function facts(operations, chats, window) {
  const unfetched = operations.length ? "" : "It has not been fetched or reached, so these settings assume that it chats. ";
  return unfetched + (chats ? `Its window is ${window ? `${count(window)} tokens` : "unknown"}.` : "It does not chat, so no agent can use it.");
}

async function ask(model, context, wanted) {
  try {
    const found = await (await call("/admin/clients", { body: { model, context, url: location.origin } })).json();
    if (wanted !== asked) return;
    scripts = { [model]: found };
    patch(byId("client-error"));
    draw();
  } catch (error) {
    asked = "";
    patch(byId("client-error"), prose(error.message));
  }
}

byId("view-connect").oninput = draw;
byId("copy").onclick = () => copy(byId("script").textContent, byId("script"));
