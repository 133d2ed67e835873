// A bar chart of a time series.

import { createSvgElement, h, renderTime, setChildren } from "./dom.js";

/** @import {HistoryBucket} from "./types.js" */

const BAR_WIDTH = 6;
const CHART_HEIGHT = 56;

/**
 * @typedef {object} Series
 * @property {string} title
 * @property {string} tone
 * @property {string} summary The aggregate value for the whole range.
 * @property {string} description
 * @property {(bucket: HistoryBucket) => number} getValue
 * @property {(value: number) => string} formatValue
 */

/** @param {HistoryBucket[]} buckets @param {Series} series */
export function renderChart(buckets, { title, tone, summary, description, getValue, formatValue }) {
  const peak = Math.max(...buckets.map(getValue));
  const caption = h("p", "muted", description);
  const bars = buckets.map((bucket, index) => {
    const height = getValue(bucket) > 0 ? Math.max(3, (CHART_HEIGHT * getValue(bucket)) / peak) : 1.5;
    const x = index * BAR_WIDTH;
    const bar = createSvgElement(
      "g",
      {},
      createSvgElement("rect", { class: "reach", x, y: 0, width: BAR_WIDTH, height: CHART_HEIGHT }),
      createSvgElement("rect", { class: getValue(bucket) > 0 ? "bar" : "none", x: x + 0.75, y: CHART_HEIGHT - height, width: BAR_WIDTH - 1.5, height, rx: 1 }),
    );
    bar.addEventListener("pointerenter", () => setChildren(caption, `${formatValue(getValue(bucket))} at `, renderTime(bucket.at)));
    return bar;
  });
  const viewBox = `0 0 ${buckets.length * BAR_WIDTH} ${CHART_HEIGHT}`;
  const label = `${title} over time, at most ${formatValue(peak)}`;
  const plot = createSvgElement("svg", { viewBox, preserveAspectRatio: "none", role: "img", "aria-label": label }, bars);
  plot.addEventListener("pointerleave", () => setChildren(caption, description));
  const axis = h("div", "axis", renderTime(buckets[0].at), peak > 0 && h("span", "peak", `peak ${formatValue(peak)}`), h("span", {}, "now"));
  return h("section", `card chart ${tone}`, h("h2", {}, title), h("div", "reading", h("strong", {}, summary), caption), plot, axis);
}
