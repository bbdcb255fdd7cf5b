// The page for trying a model, at whichever of its tasks the user chooses.

import * as chat from "./chat.js";
import { byId, options, patch } from "./dom.js";
import { data } from "./store.js";
import * as tasks from "./tasks.js";

export const needs = ["models"];

const TASKS = { generate: "Chat", embed: "Similarity", rerank: "Ranking", transcribe: "Transcription", speak: "Speech", generate_image: "Images" };

export function draw() {
  if (data.models) drawChoices();
  const task = byId("task").value || "generate";
  for (const part of byId("view-playground").querySelectorAll("[data-tasks]")) {
    part.hidden = !part.dataset.tasks.split(" ").includes(task);
  }
  if (task === "generate") chat.draw();
  tasks.draw(task, byId("model").value);
}

function drawChoices() {
  const { models } = data.models;
  const named = new Map(models.flatMap((model) => [model, ...model.presets].map(({ name }) => [name, model])));
  const untouched = !byId("model").value;
  patch(byId("model"), options([...named.keys()]));
  const warm = models.find((model) => model.variants.some((variant) => variant.state === "loaded"));
  if (untouched && warm) byId("model").value = warm.name;
  const known = named.get(byId("model").value)?.variants.flatMap((variant) => variant.operations) ?? [];
  // What a model does is unknown until it has been fetched, so every task is offered.
  const offered = Object.keys(TASKS).filter((task) => !known.length || known.includes(task));
  patch(byId("task"), options(offered, (task) => TASKS[task]));
  byId("task").parentElement.hidden = offered.length < 2;
  byId("unfetched").hidden = known.length > 0 || !models.length;
}

byId("model").onchange = byId("task").onchange = draw;
byId("settings").onsubmit = (event) => event.preventDefault();
