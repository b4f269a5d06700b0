// The entry point of an HTML report. Its figures and Plotly are embedded in the page by views/html_report.py.
import { element } from "./dom.js";
import { standAlone } from "./standalone.js";

function unpack(id) {
  const text = atob(document.getElementById(id).textContent);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

/** The stored variant of a chart that is nearest to the user's selection. */
function variantOf(chart, asked) {
  const [control] = chart.controls;
  let value = asked[control?.name];
  if (value === undefined) return chart;
  const away = (stop) => Math.abs(stop - asked.step);
  if (control.kind === "step") value = control.options.reduce((best, stop) => (away(stop) < away(best) ? stop : best));
  return Object.hasOwn(chart.variants, value) ? { ...chart.variants[value], controls: [{ ...control, value }] } : chart;
}

function withArrays(chart, arrays) {
  const figure = structuredClone(chart.figure); // Plotly mutates the figure that it is given
  for (const trace of figure?.data ?? []) {
    for (const key of ["x", "y", "z", "customdata"]) if (key in trace) trace[key] = JSON.parse(arrays[trace[key]]);
  }
  return { ...chart, figure };
}

const unpacked = (async () => {
  const [plotly, runs] = await Promise.all([unpack("packed-plotly"), unpack("packed-runs")]);
  document.head.append(element("script", plotly));
  return JSON.parse(runs);
})();

standAlone({
  canCompare: false, // a report of several runs always compares them
  list: () => unpacked,
  async view(asked) {
    const { pages, arrays } = await unpacked;
    const page = pages[asked.theme][asked.run][asked.view];
    const charts = page.charts.filter(({ name }) => !asked.only.length || asked.only.includes(name));
    return { ...page, charts: charts.map((chart) => withArrays(variantOf(chart, asked), arrays)) };
  },
}).refresh();
