// The zoom that all charts share, in steps. A figure whose x axis is steps says so in `layout.meta.steps`:
// `true` for a numeric axis, or each column's first and last step for a heatmap.

/** The first and last step that a figure's x axis shows, or null if it does not show steps. */
export function stepsOf({ meta, xaxis }) {
  const [low, high] = xaxis.range;
  if (!meta?.steps) return null;
  if (meta.steps === true) return [Math.max(Math.floor(low), 0), Math.max(Math.ceil(high), 1)];
  const column = (at) => meta.steps[Math.min(Math.max(Math.round(at), 0), meta.steps.length - 1)];
  return [column(low)[0], column(high)[1]];
}

/** The layout with the zoom applied. Plotly keeps the user's changes to a part while its `uirevision` is unchanged. */
export function zoomed(layout, { steps, resets }, title) {
  const xaxis = { ...layout.xaxis };
  const columns = layout.meta?.steps;
  if (columns) xaxis.uirevision = `${title} ${resets} ${steps}`;
  const range = steps && columns && rangeOf(columns, steps);
  if (range) Object.assign(xaxis, { range, autorange: false, autorangeoptions: {} });
  if (range && columns === true) xaxis.dtick = steps[1] - steps[0] < 8 ? 1 : undefined;
  return { ...layout, xaxis, uirevision: `${title} ${resets}`, legend: { ...layout.legend, uirevision: title } };
}

function rangeOf(columns, [first, last]) {
  if (columns === true) return first < last ? [first, last] : [first - 1, last + 1];
  const low = columns.findIndex(([, end]) => end >= first);
  const high = columns.findLastIndex(([start]) => start <= last);
  // If the zoom lies between two deep steps, `low` exceeds `high`, and the range covers the column on each side.
  return low < 0 || high < 0 ? null : [Math.min(low, high) - 0.5, Math.max(low, high) + 0.5];
}
