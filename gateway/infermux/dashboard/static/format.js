// Numbers, as people read them.

const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const CLOCK = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const DAY = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric" });
export const NONE = "–";

export const compact = (value) => COMPACT.format(value < 10 ? Math.round(value * 10) / 10 : value);
export const count = (value) => value.toLocaleString("en");
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const percent = (share) => `${Math.round(share * 100)}%`;
export const clock = (time) => CLOCK.format(time * 1000);
export const moment = (time) => `${DAY.format(time * 1000)} ${clock(time)}`;
export const dotted = (...parts) => parts.filter(Boolean).join(" · ");
export const sum = (items, read) => items.reduce((total, item) => total + (read(item) ?? 0), 0);

export function bytes(size) {
  if (size < 2 ** 30) return `${Math.round(size / 2 ** 20)} MiB`;
  return `${Number((size / 2 ** 30).toFixed(1))} GiB`;
}

export function duration(seconds) {
  if (seconds === null || seconds === undefined) return NONE;
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 99.5) return `${Number(seconds.toFixed(seconds < 10 ? 1 : 0))} s`;
  return seconds < 6000 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
}
