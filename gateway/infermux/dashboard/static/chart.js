// A small time chart. The pointer or the arrow keys show the values at one moment.

import { h, swatch } from "./dom.js";
import { clock } from "./format.js";

const HEIGHT = 100;
// The index of the selected point, by chart title.
const cursors = new Map();
const LAST_TEN_MINUTES = { name: "last minute", from: "10 min ago", to: "now", moment: clock };

// A series with `apart` set is shown as a number but not plotted, since it would dwarf the others.
export function chart({ title, format, bars, series, times, period = LAST_TEN_MINUTES }, redraw) {
  const cursor = cursors.get(title) ?? null;
  const plotted = series.filter((one) => !one.apart);
  const top = ceiling(Math.max(...plotted.flatMap((one) => one.values)));

  function point(index) {
    cursors.set(title, index === null ? null : Math.min(Math.max(index, 0), times.length - 1));
    redraw();
  }

  const events = {
    onpointermove(event) {
      const { left, width } = event.currentTarget.getBoundingClientRect();
      point(Math.floor(((event.clientX - left) / width) * times.length));
    },
    onkeydown(event) {
      const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (move) point((cursor ?? times.length) + move);
    },
    onpointerleave: () => point(null),
    onblur: () => point(null),
  };
  const figures = series.map(({ name, colour, apart, values, recent }) =>
    h(
      "div.figure",
      h("b", format(cursor === null ? recent : values[cursor])),
      h("span", !apart && swatch(colour), name),
    ),
  );
  return h(
    "article.card.chart",
    h("header", h("h3", title), h("span.muted", cursor === null ? period.name : period.moment(times[cursor]))),
    h("div.figures", figures),
    h(
      "div.plot",
      { tabindex: 0, role: "group", "aria-label": `${title}. Arrow keys read it.`, ...events },
      h(
        "svg",
        { viewBox: `0 0 ${times.length} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": "true" },
        h("path.grid", { d: `M0 0H${times.length}M0 ${HEIGHT / 2}H${times.length}` }),
        plotted.map((one) => (bars ? columns : line)(one, (value) => HEIGHT * (1 - value / top))),
        cursor !== null && h("path.cursor", { d: `M${cursor + 0.5} 0V${HEIGHT}` }),
      ),
      h("span.scale", format(top)),
    ),
    h("div.axis", h("span", period.from), h("span", period.to)),
  );
}

// The top of the y axis: the first round number at least 10% above the data.
function ceiling(most) {
  if (!(most > 0)) return 1;
  const unit = 10 ** Math.floor(Math.log10(most));
  return unit * [1.5, 2, 3, 4, 6, 8, 10, 15].find((step) => step * unit >= most * 1.1);
}

function columns({ values, colour }, y) {
  const bar = (value, x) => (value ? `M${x + 0.14} ${HEIGHT}V${y(value)}h0.72V${HEIGHT}z` : "");
  return h("path.bars", { d: values.map(bar).join(""), style: { "--colour": colour } });
}

// Draw a series as a line, with a gap at each null. An isolated value is drawn as a dot.
function line({ values, colour }, y) {
  const runs = [[]];
  values.forEach((value, x) => (value === null ? runs.push([]) : runs.at(-1).push([x + 0.5, y(value)])));
  const drawn = runs.filter((run) => run.length);
  const path = (run) => `M${run.join("L")}`;
  const area = (run) => `${path(run)}V${HEIGHT}H${run[0][0]}z`;
  const style = { "--colour": colour };
  return [
    h("path.area", { d: drawn.map(area).join(""), style }),
    h("path.line", { d: drawn.filter((run) => run.length > 1).map(path).join(""), style }),
    h("path.line.dots", { d: drawn.map((run) => (run[1] ? "" : `${path(run)}h0`)).join(""), style }),
  ];
}
