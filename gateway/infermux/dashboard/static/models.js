// Every variant, with its state and its buttons.

import { Unreachable, call } from "./api.js";
import { byId, empty, h, patch, pill, prose, swatch } from "./dom.js";
import { announce } from "./feedback.js";
import { NONE, bytes, clock, count, dotted, duration, percent } from "./format.js";
import { colourOf, data, refresh } from "./store.js";

const STATES = {
  loaded: ["Loaded", "good"],
  loading: ["Loading", "busy"],
  available: ["Not loaded", "plain"],
  absent: ["Not fetched", "plain"],
  failed: ["Failed", "bad"],
  unplaceable: ["Cannot run", "warn"],
  draining: ["Draining", "warn"],
  stopping: ["Unloading", "busy"],
  dozing: ["Asleep", "plain"],
  asleep: ["Asleep", "plain"],
  conversion: ["Converting", "busy"],
  download: ["Fetching", "busy"],
  cancelling: ["Cancelling", "warn"],
  down: ["Down", "bad"],
};
const CANCELLED = 499;
const HEADINGS = ["Model", "Variant", "State", "Where", "Memory", "Context", "", ""];
// By variant: the action that is under way, and why the last one failed.
const pending = new Map();
const errors = new Map();
// The model whose removal is yet to be confirmed.
let doomed = null;

export function drawModels() {
  // Drop errors from before a config edit or a restart, either of which may have fixed them.
  for (const [id, { edition }] of errors) if (edition !== data.ps.edition) errors.delete(id);
  const rows = data.models.models.flatMap((model) => model.variants.map((v) => row(model, v)));
  const head = h("div.row.variant.head", { "aria-hidden": "true" }, HEADINGS.map((text) => h("span", text)));
  patch(byId("models"), rows.length ? [head, rows] : empty("The config has no models yet."));
}

function row(model, variant) {
  const id = `${model.name}/${variant.name}`;
  const instances = data.ps.instances.filter((i) => i.model === model.name && i.variant === variant.name);
  const [instance] = instances;
  const later = variant !== model.variants[0];
  const reserved = instances.flatMap((one) => Object.values(one.memory)).reduce((a, b) => a + b, 0);
  const estimate = variant.memory && `${variant.measured ? "" : "~"}${bytes(variant.memory)}`;
  const context = instance?.context ?? variant.context;
  const devices = [...new Set(instances.flatMap((one) => one.devices))];
  const outage = data.remotes?.find(({ source }) => source === variant.source)?.problem;
  // The gateway itself follows a fault in a model's files or engine, and knows when that is mended.
  const isFollowed = variant.problem && (!variant.operations.length || variant.state === "unplaceable");
  if (errors.get(id)?.action === "load" && (instance || isFollowed)) errors.delete(id);
  const problem = outage ?? errors.get(id)?.message ?? variant.problem;
  const media = variant.modalities.filter((modality) => modality !== "text");
  const engine = variant.engine !== variant.name && variant.engine;
  return h(
    later ? "div.row.variant.later" : "div.row.variant",
    { "data-key": id, role: "group", "aria-label": id },
    h("span.name", swatch(colourOf(model.name)), h("b.clip", { title: model.name }, model.name)),
    h(
      "span.what.clip",
      { title: variant.source },
      variant.name,
      h("span.muted", [engine, ...media].filter(Boolean).map((word) => ` · ${word}`)),
    ),
    h("span.state", outage ? pill(...STATES.down) : state(variant, instances)),
    h(
      "span.where.clip",
      instance && (devices.join(", ") || "remote"),
      instance && !outage && h("span.muted", ` · ${activity(instances)}`),
    ),
    h("span.amount", reserved ? bytes(reserved) : estimate || NONE),
    h("span.amount", context ? count(context) : NONE),
    button(id, { model: model.name, variant: variant.name }, instance, variant),
    h("span.remove", !later && removeButton(model.name)),
    doomed === model.name && !later && confirmation(id, model.name),
    instance?.split && h("p.split", split(instance)),
    problem && h("p.problem", prose(problem)),
  );
}

function split({ split, devices }) {
  const parts = split.gpu_layers.map((layers, at) => `${layers} layers on ${devices[at]}`);
  if (split.cpu_layers) parts.push(`${split.cpu_layers} layers in RAM`);
  if (split.cpu_experts) parts.push(`the experts of ${split.cpu_experts} in RAM`);
  if (split.output_in_ram) parts.push("the output layer in RAM");
  return `Split: ${parts.join(", ")}.`;
}

function state({ state, phase, download }, instances) {
  if (download && phase !== "cancelling") {
    const label = `Downloaded ${bytes(download.done)} of ${bytes(download.total)}`;
    const bar = h("progress", { max: download.total, value: download.done, "aria-label": label, title: label });
    return [bar, percent(download.done / download.total)];
  }
  const states = instances.map((instance) => instance.state);
  const shown = states.includes("ready") ? "loaded" : (states[0] ?? (phase in STATES ? phase : state));
  return pill(...(STATES[shown] ?? [shown]));
}

function activity(instances) {
  const total = (field) => instances.reduce((all, instance) => all + instance[field], 0);
  const idle = Math.min(...instances.map((instance) => instance.idle_seconds ?? 0));
  return dotted(
    total("requests") ? `${total("requests")} of ${total("slots")} slots` : idle < 1 ? "idle" : `idle ${duration(idle)}`,
    instances[0].pinned && "pinned",
  );
}

function button(id, target, instance, variant) {
  const loading = (variant.state === "loading" || variant.download) && (pending.get(id) ?? "load") === "load";
  const action = loading ? "cancel" : (pending.get(id) ?? (instance ? "unload" : "load"));
  const waiting = pending.has(id) && !loading;
  const label = action[0].toUpperCase() + action.slice(1);
  // Remove the handler instead of setting `disabled`, which would lose the keyboard's focus.
  const onclick = waiting ? null : () => act(id, action, target);
  return h("button", { "aria-label": `${label} ${id}`, "aria-disabled": waiting && "true", onclick }, label);
}

function ask(name) {
  const row = document.activeElement.closest(".variant");
  doomed = name;
  drawModels();
  row?.querySelector(name ? ".confirm .quiet" : ".remove button").focus();
}

function removeButton(name) {
  return h("button.quiet", { "aria-label": `Remove ${name}`, title: "Remove", onclick: () => ask(name) }, "×");
}

function confirmation(id, model) {
  function remove() {
    doomed = null;
    act(id, "remove", { model });
  }
  return h(
    "div.confirm.controls",
    h("span", "Take it out of the config? Its files stay on disk."),
    h("button", { onclick: remove }, "Yes, remove"),
    h("button.quiet", { onclick: () => ask(null) }, "Keep"),
  );
}

async function act(id, action, body) {
  pending.set(id, action);
  errors.delete(id);
  drawModels();
  // After 300 ms any download has begun, so a refresh shows its progress.
  setTimeout(refresh, 300);
  try {
    await call(`/admin/${action}`, { body });
    if (action === "cancel") announce(`The load of ${id} was cancelled. What it had downloaded is kept.`);
    if (action === "remove") announce(`${body.model} was taken out of the config.`);
  } catch (error) {
    const expected = error instanceof Unreachable || error.status === CANCELLED;
    const message = `At ${clock(Date.now() / 1000)}, it failed to ${action}: ${error.message}`;
    if (!expected) errors.set(id, { action, message, edition: data.ps.edition });
  }
  if (pending.get(id) === action) pending.delete(id);
  refresh();
}
