// The form that adds a model by its short name, hub id or link, after saying whether it would fit.

import { call } from "./api.js";
import { byId, h, patch, pill, prose } from "./dom.js";
import { announce } from "./feedback.js";
import { bytes, count, sum } from "./format.js";
import { data, refresh } from "./store.js";

// The source that has been looked up, and may now be added.
let checked = null;
let busy = false;

function show(...verdict) {
  patch(byId("verdict"), verdict);
  patch(byId("add"), checked ? "Add and download" : "Check");
  byId("add").ariaDisabled = busy || null;
}

function verdict({ action, fits, files, memory, context, split, evicts, others }) {
  if (action === "refuse") {
    return [pill(fits === false ? "Does not fit" : "Cannot run", "bad"), " ", prose(Object.values(others).join(" "))];
  }
  const size = sum(Object.values(files), (one) => one);
  const download = action === "fetch" ? size > 0 && `It is ${bytes(size)} to download. ` : "It is already on disk. ";
  if (!fits) {
    const most = Math.max(...data.devices.devices.map((device) => device.budget));
    return [download, `Whether it fits shows once it is fetched. The largest budget is ${bytes(most)}.`];
  }
  const places = Object.entries(memory).map(([device, needed]) => `${bytes(needed)} on ${device}`);
  return [
    pill(split?.cpu_layers || split?.cpu_experts ? "Fits, partly in RAM" : "Fits", "good"),
    " ",
    download,
    `It takes ${places.join(" and ")}${context ? `, with a window of ${count(context)}` : ""}.`,
    evicts.length > 0 && ` Loading it would unload ${evicts.map((one) => one.model).join(" and ")}.`,
  ];
}

async function submit(source) {
  if (checked === source) {
    await call("/admin/add", { body: { source, name: byId("new-name").value.trim() || null } });
    announce(`${source} was added, and its download has begun.`);
    byId("adding").reset();
    checked = null;
    refresh();
    return [];
  }
  const answer = await (await call("/admin/preview", { body: { source } })).json();
  if (byId("source").value.trim() !== source) return [];
  checked = answer.action === "refuse" ? null : source;
  byId("new-name").placeholder = answer.model;
  return verdict(answer);
}

byId("adding").onsubmit = async (event) => {
  event.preventDefault();
  if (busy) return;
  busy = true;
  show(checked ? "Adding it." : "Looking it up.");
  const said = await submit(byId("source").value.trim()).catch((error) => h("span.error", prose(error.message)));
  busy = false;
  show(said);
};

byId("source").oninput = () => {
  checked = null;
  show();
};
