// The studio's search: its limits, and a table of layouts to apply.
import { element } from "./dom.js";
import { showFields, valueOf } from "./fields.js";

export class Search {
  #root;
  #apply;
  #job = null;
  #layout = null;

  /** `find` takes the search limits and returns the table. `apply` takes the settings that a row changes. */
  constructor(root, find, apply) {
    this.#root = root;
    this.#apply = apply;
    const form = root.querySelector("form");
    form.onsubmit = (event) => {
      event.preventDefault();
      const inputs = [...form.querySelectorAll("[name]")];
      this.#run(() => find(Object.fromEntries(inputs.map((input) => [input.name, valueOf(input)]))));
    };
  }

  /** Search results are kept while only the layout changes, and cleared when the job changes. */
  show({ fields, job, layout }) {
    const parent = this.#root.querySelector(".fields");
    const typed = (name) => [...parent.querySelectorAll("[name]")].find((input) => input.name === name)?.value;
    showFields(parent, fields.map((field) => ({ ...field, value: typed(field.name) ?? field.value })));
    if (job !== this.#job) this.#showTable({});
    [this.#job, this.#layout] = [job, layout];
    this.#markApplied();
  }

  async #run(find) {
    const button = this.#root.querySelector(".primary");
    Object.assign(button, { disabled: true, textContent: "Searching…" });
    const table = await find().catch((error) => ({ outcome: error.message, job: this.#job }));
    Object.assign(button, { disabled: false, textContent: "Search" });
    if (table.job !== this.#job) return;
    this.#showTable(table);
    this.#markApplied();
    this.#root.scrollIntoView({ block: "nearest", behavior: "smooth" });
  }

  #showTable({ outcome = "", columns = [], rows = [] }) {
    Object.assign(this.#root.querySelector(".outcome"), { textContent: outcome, hidden: !outcome });
    const head = element("tr", "");
    head.append(...[...columns, ""].map((title) => element("th", title)));
    const body = rows.map(({ cells, changes, layout }) => {
      const button = Object.assign(element("button", ""), { type: "button", value: layout });
      button.onclick = () => this.#apply(changes);
      const row = element("tr", "");
      row.append(...[...cells, ""].map((cell) => element("td", cell)));
      row.lastChild.append(button);
      return row;
    });
    this.#root.querySelector("table").replaceChildren(...(rows.length ? [head, ...body] : []));
  }

  #markApplied() {
    for (const button of this.#root.querySelectorAll("table button")) {
      const applied = button.value === this.#layout;
      button.textContent = applied ? "Applied" : "Apply";
      button.closest("tr").ariaCurrent = applied ? "true" : null;
    }
  }
}
