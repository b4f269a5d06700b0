// The text above the charts: the run's summary, the overview, and the table that compares runs.
import { element, fromTemplate } from "./dom.js";

const UNITS = [["day", 86400], ["hour", 3600], ["minute", 60], ["second", 1]];

function ago(age) {
  const seconds = Math.max(age, 1);
  const [unit, size] = UNITS.find(([, size]) => seconds >= size);
  return new Intl.RelativeTimeFormat("en").format(-Math.floor(seconds / size), unit);
}

export function showSummary(root, { state, age_s: age, facts = [], warnings = [] }) {
  const all = [...facts];
  if (Number.isFinite(age)) all.push(["Last record", ago(age)]);
  if (state) all.unshift(["State", state]);
  const items = all.map(([label, value]) => {
    const item = element("div", "", "fact");
    item.append(element("span", label, "label"), Object.assign(element("span", value, "value"), { title: value }));
    return item;
  });
  if (state) items[0].dataset.state = state;
  root.querySelector(".summary").replaceChildren(...items);
  root.querySelector(".warnings").replaceChildren(...warnings.map((warning) => element("p", warning)));
}

/** Whether a part's data has changed. Redrawing only then preserves text selection and scrolling in a live run. */
function changed(part, data) {
  const text = JSON.stringify(data);
  return part.drawn !== text && Boolean((part.drawn = text));
}

export function showOverview(root, overview, zoomToStep) {
  const part = (selector) => root.querySelector(`.overview ${selector}`);
  root.querySelector(".overview").hidden = !overview;
  if (!overview) return;
  const { health, findings, progress, headlines } = overview;
  part(".health").dataset.level = health.level;
  part(".health h2").textContent = health.title;
  if (changed(part(".findings"), [health, findings])) {
    const items = findings.map((finding) => findingItem(finding));
    part(".findings").replaceChildren(...health.lines.map((line) => element("li", line, "remark")), ...items);
  }
  part(".findings").onclick = ({ target }) => target.matches("button") && zoomToStep(Number(target.value));
  part(".progress h2").textContent = progress.title;
  part(".progress .left").textContent = progress.left;
  part(".progress .subtitle").textContent = progress.detail;
  Object.assign(part("progress"), { value: progress.fraction ?? 0, hidden: progress.fraction === null });
  showHeadlines(part(".headlines"), headlines);
}

export function showHeadlines(parent, headlines) {
  if (!changed(parent, headlines)) return;
  const tiles = headlines.map(({ label, value, detail, level }) => {
    const tile = element("div", "", "card headline");
    tile.append(element("span", label, "label"), element("span", value, "value"), element("span", detail, "subtitle"));
    if (level) tile.dataset.level = level;
    return tile;
  });
  parent.replaceChildren(...tiles);
}

function findingItem({ severity, step, place, message, hint }) {
  const item = fromTemplate("finding");
  item.dataset.level = severity;
  Object.assign(item.querySelector("button"), { textContent: `Step ${step.toLocaleString("en")}`, value: step });
  item.querySelector(".words").append(element("strong", place), ` ${message}`);
  item.querySelector(".subtitle").textContent = hint;
  return item;
}

export function showComparison(root, comparison) {
  const card = root.querySelector(".comparison");
  card.hidden = !comparison;
  if (!comparison || !changed(card, comparison)) return;
  card.querySelector(".subtitle").textContent = comparison.subtitle;
  const row = (first, cells) => {
    const made = element("tr", "");
    made.append(element("th", first), ...cells);
    return made;
  };
  const head = comparison.runs.map(({ name, colour }) => {
    const cell = element("th", name, "run");
    cell.style.setProperty("--run", colour);
    return cell;
  });
  const rows = comparison.rows.map(({ label, values, changes }) => {
    const cells = values.map((value) => element("td", value));
    changes.forEach((change, at) => change && cells[at].append(element("span", change, "change")));
    return row(label, cells);
  });
  card.querySelector("table").replaceChildren(row("", head), ...rows);
}
