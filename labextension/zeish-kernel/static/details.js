// What the selected step holds, or how it differs from another.

import { branchActions } from "./branch.js";
import { button, code, element, note, table } from "./dom.js";
import { Notification, OutputArea, OutputAreaModel, Widget } from "./lab.js";
import { NOTICE_MS, report } from "./moves.js";
import { outputsOf } from "./outputs.js";
import * as words from "./words.js";

/** @import { IEditorLanguageRegistry } from "@jupyterlab/codemirror" */
/** @import { Timeline } from "./timeline.js" */

/** Reading a snapshot starts a clone, so a step that the selection only passes over isn't read. */
const SETTLE_MS = 400;
const DEFINITIONS = /^(module|function|type|ABCMeta)$/;
const SIGNS = { added: "+", removed: "−", changed: "~" };

/** @param {string} text */
const heading = (text) => element("h3", {}, text);

/** @type {(name: string, text: string) => Node} */
const described = (name, text) =>
  element("div", {}, code(name), " ", element("span", { class: "zeish-facts" }, text));

/** @param {Differences} found */
function differences(found) {
  const rows = [found.variables, found.files, found.packages]
    .flat()
    .map(({ name, verb, detail }) => [
      element("span", { class: `zeish-${verb}`, role: "img", "aria-label": verb, title: verb }, SIGNS[verb]),
      described(name, detail),
    ]);
  return [
    rows.length ? table(rows) : note("No variable, file or package differs."),
    ...found.notes.map(note),
  ];
}

/**
 * Runs `%recover`, which is a step like any other.
 * @param {Timeline} timeline
 * @param {Step} step
 * @param {string} name
 */
async function recover(timeline, step, name) {
  const toast = Notification.emit(`Bringing back ${name}…`, "in-progress", { autoClose: 600_000 });
  try {
    const request = { code: `%recover ${name} --from ${step.saved.slice(0, 8)}`, stop_on_error: false };
    const reply = (await timeline.kernel?.requestExecute(request).done)?.content;
    if (reply?.status !== "ok") {
      throw new Error(reply?.status === "error" ? reply.evalue : "It was stopped.");
    }
    Notification.info(`${name} is ${step.branch ? "here" : "back"}, as it was after ${words.name(step)}.`, {
      autoClose: NOTICE_MS,
    });
  } finally {
    Notification.dismiss(toast);
  }
}

/**
 * @param {Timeline} timeline
 * @param {Step} step
 * @param {string} name A guest's word.
 */
function recoverButton(timeline, step, name) {
  const node = button(step.branch ? "Take" : "Bring Back", () => recover(timeline, step, name).catch(report));
  node.setAttribute("aria-label", `${step.branch ? "Take" : "Bring back"} ${name}`);
  return /^\p{XID_Continue}+$/u.test(name) && step !== timeline.here && node;
}

export class Details extends Widget {
  #languages;
  #shown = "";
  /** @type {import("@jupyterlab/outputarea").OutputArea | undefined} */
  #output;
  /** One clone is read at a time, and only for what is still selected when its turn comes. */
  #reading = Promise.resolve();

  /** @param {IEditorLanguageRegistry | null} languages */
  constructor(languages) {
    super({
      node: element("div", { class: "zeish-details", tabindex: "0", role: "region", "aria-label": "Step" }),
    });
    this.#languages = languages;
  }

  /**
   * @param {Timeline | undefined} timeline
   * @param {Step | undefined} step
   * @param {Step | undefined} compared
   */
  display(timeline, step, compared) {
    const key = JSON.stringify([step?.id, step?.saved, step?.outcome, step === timeline?.here, compared?.id]);
    if (key === this.#shown) {
      return;
    }
    this.#shown = key;
    this.#output?.model.dispose();
    this.#output?.dispose();
    if (!timeline || !step) {
      this.node.replaceChildren(note("Select a step to see its code, its variables and what it changed."));
    } else if (compared === step) {
      this.node.replaceChildren(note("Now select the step to compare it with."));
    } else if (compared) {
      this.#showComparison(timeline, ...(compared.began < step.began ? [compared, step] : [step, compared]));
    } else {
      this.#showStep(timeline, step);
    }
  }

  /**
   * @param {Timeline} timeline
   * @param {...Step} both
   */
  #showComparison(timeline, ...both) {
    const [older, newer] = both;
    const ask = async () => differences(await timeline.ask("compare", { older: older.id, newer: newer.id }));
    this.node.replaceChildren(heading(`From ${words.name(older)} to ${words.name(newer)}`), this.#later(ask));
  }

  /**
   * @param {Timeline} timeline
   * @param {Step} step
   */
  #showStep(timeline, step) {
    const source = element("div");
    const none =
      step.outcome === "running"
        ? "This cell is still running."
        : "This step has no snapshot, so its variables can't be shown." +
          (step.branch ? "" : " Restore offers to replay cells up to it.");
    const comparison = element("div");
    const compare = () =>
      comparison.replaceChildren(
        heading("From the present to this"),
        this.#later(async () => differences(await timeline.ask("compare", { newer: step.id }))),
      );
    this.node.replaceChildren(
      ...(step.branch ? [branchActions(timeline, step, compare), comparison] : []),
      source,
      this.#outputOf(timeline, step),
      step.saved ? this.#later(() => this.#contents(timeline, step)) : note(none),
    );
    timeline.ask("code", { step: step.id }).then(
      async (found) => {
        const text = element("pre", { class: "zeish-code" });
        source.append(...(found.message ? [note(found.message)] : []), ...(found.code ? [text] : []));
        if (this.#languages) {
          await this.#languages.highlight(found.code, this.#languages.findBest("python"), text);
        } else {
          text.append(found.code);
        }
      },
      (error) => source.append(note(words.cause(error))),
    );
  }

  /**
   * @param {Timeline} timeline
   * @param {Step} step
   */
  #outputOf(timeline, step) {
    const node = element("div", { class: "zeish-output" });
    const draw = (/** @type {Answers["output"]} */ kept) => {
      const values = outputsOf(kept);
      if (values.length && this.node.contains(node) && node.isConnected) {
        const model = new OutputAreaModel({ trusted: true, values });
        this.#output = new OutputArea({ model, rendermime: timeline.notebook.content.rendermime });
        node.append(heading("Output"));
        Widget.attach(this.#output, node);
      }
    };
    timeline.ask("output", { step: step.id }).then(draw, (error) => node.append(note(words.cause(error))));
    return node;
  }

  /**
   * @param {Timeline} timeline
   * @param {Step} step
   */
  async #contents(timeline, step) {
    const { variables, since, changes } = await timeline.ask("inspect", { step: step.id });
    const base = timeline.steps.get(since ?? "");
    const what =
      !base || base.id === step.parent ? "What it changed" : `What changed since ${words.name(base)}`;
    const data = variables.filter(({ type }) => !DEFINITIONS.test(type));
    const rows = data.map(({ name, type, shape, preview }) => [
      described(name, [type, shape, preview && `= ${preview}`].filter(Boolean).join(" ")),
      recoverButton(timeline, step, name),
    ]);
    const defined = variables.filter(({ type }) => DEFINITIONS.test(type)).map(({ name }) => name);
    return [
      ...(changes ? [heading(what), ...differences(changes)] : []),
      heading("Variables"),
      rows.length ? table(rows) : note("It has none."),
      ...(defined.length ? [note(`Modules, classes and functions: ${defined.join(", ")}`)] : []),
    ];
  }

  /** @param {() => Promise<Node[]>} read */
  #later(read) {
    const node = element("div", { "aria-busy": "true" }, note("Reading a clone of the snapshot…"));
    const fill = async () => {
      if (this.node.contains(node)) {
        node.replaceChildren(...(await read().catch((error) => [note(words.cause(error))])));
        node.removeAttribute("aria-busy");
      }
    };
    setTimeout(() => (this.#reading = this.#reading.then(fill)), SETTLE_MS);
    return node;
  }
}
