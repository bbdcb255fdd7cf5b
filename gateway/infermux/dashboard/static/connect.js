// The page of settings that point an agent or a client at the gateway.

import { call } from "./api.js";
import { byId, h, patch, prose } from "./dom.js";
import { data } from "./store.js";

export const needs = ["models"];

// The cache key of `scripts`: the model, the config's edition and the context windows.
let asked = "";
let scripts = {};

const options = (names) => names.map((name) => h("option", { value: name, "data-key": name }, name));

export function draw() {
  if (!data.models) return;
  const names = data.models.models.flatMap((model) => [model, ...model.presets].map(({ name }) => name));
  patch(byId("client-model"), options(names));
  const model = byId("client-model").value;
  const windows = data.models.models.map(({ variants }) => variants.map((variant) => variant.context));
  const wanted = JSON.stringify([model, data.ps?.edition, windows]);
  if (model && wanted !== asked) ask(model, (asked = wanted));
  const own = Object.hasOwn(scripts, model) ? scripts[model] : null;
  if (own) patch(byId("client"), options(Object.keys(own)));
  patch(byId("script"), own?.[byId("client").value] ?? "");
}

async function ask(model, wanted) {
  try {
    const found = await (await call("/admin/clients", { body: { model, url: location.origin } })).json();
    if (wanted !== asked) return;
    scripts = { [model]: found };
    patch(byId("copied"));
    draw();
  } catch (error) {
    asked = "";
    patch(byId("copied"), prose(error.message));
  }
}

byId("view-connect").oninput = () => {
  patch(byId("copied"));
  draw();
};

byId("copy").onclick = async () => {
  // A page has no clipboard over plain HTTP, unless it is on this machine.
  getSelection().selectAllChildren(byId("script"));
  const copied = await navigator.clipboard?.writeText(byId("script").textContent).then(() => true, () => false);
  patch(byId("copied"), copied ? "Copied." : "It is selected. Copy it with the keyboard.");
};
