// A fork's results as a table that sorts. The output holds only an id: the rows come from the host.

import { button, code, element, note } from "./dom.js";
import { Widget } from "./lab.js";
import { move } from "./moves.js";

/** @import { IRenderMime } from "@jupyterlab/rendermime" */
/** @import { Timeline } from "./timeline.js" */

const MIME = "application/vnd.zeish.fork+json";
const MOST_ROWS = 100;
const MOST_KEYS = 12;
const NUMBER = /^(?:\w+=)?(?:(?:np\.\w+|tensor)\()?(-?\d+\.?\d*(?:e[-+]?\d+)?)\)?$/;
const NUMBER_OBJECT = /^np\.(?:float|u?int)\d+\((.*)\)$/;
const NOTHING = /^(|None|nan|np\.float\d+\(nan\))$/;
const NATURALLY = new Intl.Collator(undefined, { numeric: true });

/** @typedef {{title: string, of: (result: ForkResult) => string | number, isValue?: boolean}} Column */

/**
 * Values that are dicts get a column for each key.
 * @param {ForkResult[]} results
 * @returns {Column[]}
 */
function columnsOf(results) {
  const keys = [...new Set(results.flatMap(({ fields }) => Object.keys(fields)))].slice(0, MOST_KEYS);
  const own = (/** @type {ForkResult} */ { fields }, /** @type {string} */ key) =>
    Object.hasOwn(fields, key) ? fields[key] : "";
  const isPlain = (/** @type {ForkResult} */ { fields }) => !Object.keys(fields).length;
  /** @type {Column[]} */
  const values = keys.map((key) => ({ title: key, of: (result) => own(result, key), isValue: true }));
  if (results.some(isPlain)) {
    const text = (/** @type {ForkResult} */ { value, ending }) => value || (ending === "done" ? "" : ending);
    values.push({ title: "Value", of: (result) => (isPlain(result) ? text(result) : ""), isValue: true });
  }
  return [
    { title: "Clone", of: (result) => result.index },
    { title: "Item", of: (result) => result.item },
    ...values,
    { title: "Time", of: (result) => result.seconds },
  ];
}

/**
 * @param {string | number} left
 * @param {string | number} right
 */
function compare(left, right) {
  const [a, b] = [left, right].map((one) => (typeof one === "number" ? one : Number(NUMBER.exec(one)?.[1])));
  return isNaN(a - b)
    ? Number(isNaN(b)) - Number(isNaN(a)) || NATURALLY.compare(`${left}`, `${right}`)
    : a - b;
}

class ForkTable extends Widget {
  #timeline;
  #column = 0;
  #descending = false;
  /** @type {unknown} */
  #id;
  /** @type {Answers["fork"] | null} */
  #fork = null;
  /** @type {unknown} The kernel that was last asked for it. */
  #asked;
  /** @type {string | undefined} The snapshot of the clone that the machine has continued as. */
  #chosen;

  /** @param {Timeline} timeline */
  constructor(timeline) {
    super();
    this.#timeline = timeline;
    this.addClass("zeish-fork");
    timeline.changed.connect(this.#follow, this);
  }

  /**
   * Until the host has answered, and if it no longer has the rows, the output has the same table as plain HTML.
   * @param {IRenderMime.IMimeModel} model
   */
  async renderModel(model) {
    this.#id = /** @type {{id?: unknown} | null} */ (model.data[MIME])?.id;
    this.#fork = this.#asked = null;
    const rendermime = this.#timeline.notebook.content.rendermime;
    const others = Object.fromEntries(Object.entries(model.data).filter(([type]) => type !== MIME));
    const type = rendermime.preferredMimeType(others, model.trusted ? "any" : "ensure");
    const renderer = type ? rendermime.createRenderer(type) : null;
    await Promise.all([renderer?.renderModel(model), this.#follow()]);
    if (renderer && !this.#fork) {
      this.node.replaceChildren(renderer.node);
    }
  }

  async #follow() {
    const timeline = this.#timeline;
    const isNew = !this.#fork && timeline.state && timeline.kernel !== this.#asked;
    if (isNew) {
      this.#asked = timeline.kernel;
      this.#fork = await timeline.ask("fork", { fork: this.#id }).catch(() => null);
    }
    const names = new Set([...timeline.branch].flatMap((id) => timeline.steps.get(id)?.names ?? []));
    const chosen = this.#fork?.results.find((result) => names.has(result.snapshot))?.snapshot;
    if (this.#fork && (isNew || chosen !== this.#chosen)) {
      this.#chosen = chosen;
      this.#draw(this.#fork);
    }
  }

  /** @param {Answers["fork"]} fork */
  #draw(fork) {
    const columns = columnsOf(fork.results);
    const [{ of, isValue }, sign] = [columns[this.#column], this.#descending ? -1 : 1];
    /** @param {ForkResult} result */
    const lacksValue = (result) =>
      Number(Boolean(isValue) && (result.ending !== "done" || NOTHING.test(`${of(result)}`)));
    const sorted = fork.results.toSorted(
      (a, b) => lacksValue(a) - lacksValue(b) || sign * compare(of(a), of(b)),
    );
    const heads = columns.map((column, at) => this.#head(column, at, fork));
    const rows = sorted.slice(0, MOST_ROWS).map((result) => this.#row(result, columns));
    const some = sorted.length > MOST_ROWS ? ` These are the first ${MOST_ROWS} in this order.` : "";
    const keep = fork.results.some((result) => result.snapshot)
      ? ""
      : " With --keep you can continue as a clone.";
    this.node.replaceChildren(
      element("table", { class: "zeish-table" }, element("tr", {}, ...heads, element("td")), ...rows),
      note(`${fork.summary} The results are in ${fork.into}.${some}${keep}`),
    );
  }

  /**
   * @param {Column} column
   * @param {number} at
   * @param {Answers["fork"]} fork
   */
  #head(column, at, fork) {
    const node = element("button", {}, column.title);
    node.addEventListener("click", () => {
      this.#descending = at === this.#column ? !this.#descending : Boolean(column.isValue);
      this.#column = at;
      this.#draw(fork);
      /** @type {HTMLElement} */ (this.node.querySelectorAll("th button")[at]).focus();
    });
    const order = at !== this.#column ? "none" : this.#descending ? "descending" : "ascending";
    return element("th", { scope: "col", "aria-sort": order }, node);
  }

  /**
   * @param {ForkResult} result
   * @param {Column[]} columns
   */
  #row(result, columns) {
    const choose = button("Continue as this one", () =>
      move(this.#timeline, "restore", { name: result.snapshot }, `Continuing as clone ${result.index}`),
    );
    choose.title = result.snapshot;
    const cells = [
      `${result.index}`,
      ...columns.slice(1, -1).map(({ of }) => code(`${of(result)}`.replace(NUMBER_OBJECT, "$1"))),
      `${result.seconds.toFixed(2)} s`,
      result.snapshot === this.#chosen
        ? element("span", { class: "zeish-badge zeish-badge-here" }, "continued as this one")
        : result.snapshot && choose,
    ];
    return element(
      "tr",
      { class: `zeish-${result.ending}` },
      ...cells.map((cell) => element("td", {}, cell)),
    );
  }
}

/** @param {Timeline} timeline */
export function renderForkTables(timeline) {
  const factory = { safe: true, mimeTypes: [MIME], createRenderer: () => new ForkTable(timeline) };
  timeline.notebook.content.rendermime.addFactory(factory, 0);
}
