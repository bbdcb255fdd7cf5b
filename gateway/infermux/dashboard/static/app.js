// The app's shell: signing in, moving between pages, and saying when the gateway cannot be reached.

import { Unreachable, call, key } from "./api.js";
import { byId, h, keepingFocus, patch, pill, prose } from "./dom.js";
import * as connect from "./connect.js";
import * as logs from "./logs.js";
import * as overview from "./overview.js";
import * as playground from "./playground.js";
import * as requests from "./requests.js";
import * as usage from "./usage.js";
import { data, failures, onChange, watch } from "./store.js";

const VIEWS = new Map(Object.entries({ overview, requests, usage, playground, connect, logs }));
const THEME = "infermux-theme";
let access = "unknown";
let wasOffline = false;

const current = () => (VIEWS.has(location.hash.slice(1)) ? location.hash.slice(1) : "overview");

// Poll the reports that the current page needs. Until we know whether a key is needed, poll only `ps`.
function follow() {
  const needs = { unknown: ["ps"], refused: ["health"], granted: ["ps", ...VIEWS.get(current()).needs] };
  watch(document.hidden ? [] : needs[access]);
  keepingFocus(draw);
}

const refusesKey = (error) => [401, 403].includes(error.status);
const isOffline = () => ["ps", "health"].some((name) => failures.has(name) && !refusesKey(failures.get(name)));

function draw() {
  const granted = access === "granted";
  byId("sign-in").hidden = access !== "refused";
  byId("sign-out").hidden = !(granted && key.get());
  document.querySelector("nav").hidden = !granted;
  for (const name of VIEWS.keys()) {
    byId(`view-${name}`).hidden = !granted || name !== current();
    document.querySelector(`nav [href="#${name}"]`).ariaCurrent = name === current() ? "page" : null;
  }
  patch(byId("connection"), isOffline() ? pill("Reconnecting", "warn") : granted && pill("Live", "good"));
  patch(byId("notices"), access !== "refused" && notices().map(notice));
  if (granted) VIEWS.get(current()).draw();
}

const notice = (text) => h("p.notice", { role: "alert" }, prose(text));

function notices() {
  if (failures.has("ps")) return ["The gateway is not answering, so the page is reconnecting. This is what it last reported."];
  const config = data.ps?.config_error;
  const refused = [...failures].filter(([, error]) => !(error instanceof Unreachable));
  return [
    ...refused.map(([name, error]) => `/admin/${name} failed: ${error.message}`),
    ...(config ? [`The last edit of the config was not taken. ${config}`] : []),
  ];
}

onChange(() => {
  const refusal = [...failures.values()].find(refusesKey);
  const isBack = wasOffline && !isOffline();
  wasOffline = !refusal && isOffline();
  if (isBack && access === "refused") {
    // The gateway may have restarted with other keys, or with none.
    access = "unknown";
    delete data.ps;
    showRefusal(null);
  } else if (refusal) {
    access = "refused";
    showRefusal(key.get() || refusal.status === 403 ? refusal : null);
    key.forget();
  } else if (data.ps && access === "unknown") access = "granted";
  follow();
  if (refusal) byId("key").focus();
});

function showRefusal(error) {
  const wrong = error?.status === 401;
  patch(byId("refusal"), error && prose(wrong ? "That key is not valid." : error.message));
}

byId("sign-in").onsubmit = async (event) => {
  event.preventDefault();
  const secret = byId("key").value.trim();
  try {
    await call("/admin/ps", { secret });
  } catch (error) {
    showRefusal(error);
    return byId("key").select();
  }
  key.set(secret);
  event.target.reset();
  showRefusal(null);
  access = "granted";
  follow();
  document.querySelector("nav [aria-current]").focus();
};

byId("sign-out").onclick = () => {
  key.forget();
  location.reload();
};

byId("theme").onclick = () => {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const chosen = (localStorage.getItem(THEME) ?? system) === "dark" ? "light" : "dark";
  if (chosen === system) localStorage.removeItem(THEME);
  else localStorage.setItem(THEME, chosen);
  applyTheme();
};

function applyTheme() {
  document.documentElement.style.colorScheme = localStorage.getItem(THEME) ?? "";
}

// Ignore a double click's second click on a button: by then Send has become Stop, and Load has become Cancel.
addEventListener(
  "click",
  (event) => {
    if (event.detail < 2 || !event.target.closest("button")) return;
    event.preventDefault();
    event.stopPropagation();
  },
  { capture: true },
);
addEventListener("hashchange", follow);
byId("view-usage").addEventListener("input", follow);
document.addEventListener("visibilitychange", follow);
applyTheme();
follow();
