// A fork's results as a table that sorts. The output holds only an id: the rows come from the host.

import { code, element, note } from "./dom.js";
import { Widget } from "./lab.js";
import { move } from "./moves.js";

/** @import { IRenderMime } from "@jupyterlab/rendermime" */
/** @import { Timeline } from "./timeline.js" */

const MIME = "application/vnd.zeish.fork+json";
const MOST_ROWS = 100;
const NUMBER = /^(?:\w+=)?(?:(?:np\.\w+|tensor)\()?(-?\d+\.?\d*(?:e[-+]?\d+)?)\)?$/;
const NATURALLY = new Intl.Collator(undefined, { numeric: true });

/** @type {Record<string, (result: ForkResult) => string | number>} */
const COLUMNS = {
  Clone: (result) => result.index,
  Item: (result) => result.item,
  Value: (result) => result.value,
  Time: (result) => result.seconds,
};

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
  #column = "Clone";
  #descending = false;

  /** @param {Timeline} timeline */
  constructor(timeline) {
    super();
    this.#timeline = timeline;
    this.addClass("zeish-fork");
  }

  /** @param {IRenderMime.IMimeModel} model */
  async renderModel(model) {
    const id = /** @type {{id?: unknown} | null} */ (model.data[MIME])?.id;
    const fork = await this.#timeline.ask("fork", { fork: id }).catch(() => null);
    if (fork) {
      return this.#draw(fork);
    }
    // Its kernel is gone, but the output has the same table as plain HTML.
    const rendermime = this.#timeline.notebook.content.rendermime;
    const others = Object.fromEntries(Object.entries(model.data).filter(([type]) => type !== MIME));
    const type = rendermime.preferredMimeType(others, model.trusted ? "any" : "ensure");
    if (type) {
      const renderer = rendermime.createRenderer(type);
      await renderer.renderModel(model);
      this.node.replaceChildren(renderer.node);
    }
  }

  /** @param {Answers["fork"]} fork */
  #draw(fork) {
    const [key, sign] = [COLUMNS[this.#column], this.#descending ? -1 : 1];
    /** @param {ForkResult} result */
    const lacksValue = (result) => Number(this.#column === "Value" && result.ending !== "done");
    const sorted = fork.results.toSorted(
      (a, b) => lacksValue(a) - lacksValue(b) || sign * compare(key(a), key(b)),
    );
    const heads = Object.keys(COLUMNS).map((column) => this.#head(column, fork));
    const rows = sorted.slice(0, MOST_ROWS).map((result) => this.#row(result));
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
   * @param {string} column
   * @param {Answers["fork"]} fork
   */
  #head(column, fork) {
    const button = element("button", { "data-column": column }, column);
    button.addEventListener("click", () => {
      this.#descending = column === this.#column ? !this.#descending : column === "Value";
      this.#column = column;
      this.#draw(fork);
      /** @type {HTMLElement} */ (this.node.querySelector(`[data-column=${column}]`)).focus();
    });
    const order = column !== this.#column ? "none" : this.#descending ? "descending" : "ascending";
    return element("th", { scope: "col", "aria-sort": order }, button);
  }

  /** @param {ForkResult} result */
  #row(result) {
    const button = element(
      "button",
      { class: "jp-mod-styled", title: result.snapshot },
      "Continue as this one",
    );
    button.addEventListener("click", () => {
      move(this.#timeline, "restore", { name: result.snapshot }, `Continuing as clone ${result.index}`);
    });
    const cells = [
      `${result.index}`,
      code(result.item),
      code(result.value || (result.ending === "done" ? "" : result.ending)),
      `${result.seconds.toFixed(2)} s`,
      result.snapshot && button,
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
