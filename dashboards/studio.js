// The Plan view. It stores the configuration without interpreting its fields: the server applies each change and
// returns the form and the charts. Requests use GET, because a notebook's TensorBoard proxy may not forward POST.
import { Card } from "./card.js";
import { element, fillSelect, recall, remember } from "./dom.js";
import { modelIn, onEdit, showGroups, valueOf } from "./fields.js";
import { Search } from "./search.js";
import { api, loadPart, loadPlotly } from "./server.js";
import { showHeadlines } from "./summary.js";

const NO_ZOOM = { steps: null, resets: 0 };

export async function createStudio(root, busy) {
  const [markup, meta] = await Promise.all([loadPart("studio.html", "studio.css"), api("meta", []), loadPlotly()]);
  root.innerHTML = markup;
  return new Studio(root, meta.examples, busy);
}

class Studio {
  #root;
  #examples;
  #busy;
  #search;
  #theme = null;
  #run = null;
  #origin = null; // { example } or { run }: the starting point that Reset restores
  #config = null;
  #page = null; // the last successful reply, redrawn when the server rejects a change
  #cards = new Map();
  #queue = Promise.resolve();
  #waiting = 0;

  constructor(root, examples, busy) {
    [this.#root, this.#examples, this.#busy] = [root, examples, busy];
    const find = async (limits) => {
      await this.#queue;
      return this.#ask("plan-search", { config: this.#config, limits });
    };
    this.#search = new Search(this.#part(".search"), find, (changes) => this.#change(changes));
    onEdit(this.#part(".form"), (input) => this.#edit(input));
    this.#part("#example").onchange = ({ target }) => this.#start(JSON.parse(target.value));
    this.#part(".reset").onclick = () => this.#start(this.#origin);
    this.#part(".toast").onclick = ({ target }) => (target.hidden = true);
  }

  /** Shows the view. `run` is the run selected in the page's run picker, if any. */
  async show(theme, run) {
    const stale = theme !== this.#theme || !this.#config;
    [this.#theme, this.#run] = [theme, run];
    if (!this.#config) await this.#restore();
    else if (stale) await this.#change({});
    this.#showOrigins();
  }

  async #restore() {
    const { origin, config } = JSON.parse(recall("plan") ?? "{}");
    if (config) await this.#update(() => ({ config }), { origin });
    if (!this.#config) await this.#start({ example: this.#examples[0].name });
  }

  #start(origin) {
    return this.#update(() => origin, { origin });
  }

  #change(changes) {
    return this.#update(() => ({ config: this.#config, changes }), {});
  }

  #edit(input) {
    const value = input.type === "file" ? modelIn(input) : valueOf(input);
    return this.#update(async () => ({ config: this.#config, changes: { [input.name]: await value } }), { input });
  }

  /** Queues a request and draws its reply. Requests run in order, so that each change builds on the previous one. */
  #update(question, { origin, input }) {
    this.#busy(++this.#waiting > 0);
    return (this.#queue = this.#queue.then(async () => {
      let toast;
      try {
        const page = await this.#ask("plan", { ...(await question()), theme: this.#theme });
        [this.#page, this.#config, this.#origin] = [page, page.config, origin ?? this.#origin];
        remember("plan", JSON.stringify({ origin: this.#origin, config: this.#config }));
        toast = { level: "info", words: page.notices.join(" ") };
        if (this.#waiting === 1) await this.#draw(page);
      } catch (error) {
        toast = { level: "error", words: error.message };
        if (this.#page) await this.#draw(this.#page).catch(() => {});
        if (input) input.ariaInvalid = "true";
      }
      Object.assign(this.#part(".toast"), { textContent: toast.words, hidden: !toast.words });
      this.#part(".toast").dataset.level = toast.level;
      this.#showOrigins();
      this.#busy(--this.#waiting > 0);
    }));
  }

  #ask(route, question) {
    return api(route, { ask: JSON.stringify(question) });
  }

  #showOrigins() {
    const runs = new Set([this.#origin?.run, this.#run].filter(Boolean));
    const options = [
      ...[...runs].map((run) => [JSON.stringify({ run }), `The run ${run}`]),
      ...this.#examples.map(({ name, title }) => [JSON.stringify({ example: name }), title]),
    ];
    fillSelect(this.#part("#example"), options, JSON.stringify(this.#origin));
  }

  async #draw({ groups, headlines, verdict, charts, search, file }) {
    showGroups(this.#part(".form"), groups);
    showHeadlines(this.#part(".headlines"), headlines);
    this.#part(".verdict").dataset.level = verdict.level;
    this.#part(".verdict h2").textContent = verdict.title;
    this.#part(".verdict ul").replaceChildren(...verdict.remedies.map((remedy) => this.#remedy(remedy)));
    this.#search.show(search);
    this.#part(".as-file pre").textContent = file;
    this.#part(".as-file a").href = `data:text/yaml;charset=utf-8,${encodeURIComponent(file)}`;
    for (const [name, card] of this.#cards) {
      if (charts.some((chart) => chart.name === name)) continue;
      card.remove();
      this.#cards.delete(name);
    }
    const parent = this.#part(".charts");
    charts.forEach(({ name }, at) => {
      if (this.#cards.has(name)) return;
      this.#cards.set(name, new Card(name, { pick: (changes) => this.#change(changes) }));
      parent.insertBefore(this.#cards.get(name).root, parent.children[at] ?? null);
    });
    for (const { name, wide } of charts) this.#cards.get(name).root.classList.toggle("wide", wide);
    for (const chart of charts) {
      await new Promise((resolve) => setTimeout(resolve)); // yield, so the numbers paint and the form stays usable
      if (this.#waiting > 1) return; // a newer change will redraw every chart
      await this.#cards.get(chart.name).show(chart, {}, NO_ZOOM);
    }
  }

  #remedy({ words, detail, changes }) {
    const button = Object.assign(element("button", "Apply"), { type: "button", onclick: () => this.#change(changes) });
    const item = element("li", "");
    item.append(element("span", words), element("span", detail, "subtitle"), button);
    return item;
  }

  #part(selector) {
    return this.#root.querySelector(selector);
  }
}
