// Telling the user that something they asked for has been done.

import { byId, h, patch, prose } from "./dom.js";

const SHOWN_MS = 6000;
let timer;

export function announce(text) {
  patch(byId("feedback"), h("p.card", prose(text)));
  clearTimeout(timer);
  timer = setTimeout(() => patch(byId("feedback")), SHOWN_MS);
}

// `shown` is the element that shows the text. A page has no clipboard over plain HTTP, unless it is on this machine.
export async function copy(text, shown) {
  const copied = await navigator.clipboard?.writeText(text).then(() => true, () => false);
  if (!copied) getSelection().selectAllChildren(shown);
  announce(copied ? "Copied." : "It is selected. Copy it with the keyboard.");
}
