// The changes to the project that are held for the user: each with its diff, to apply or to discard.

import { button as plainButton, code, element, note } from "./dom.js";
import { Dialog, showDialog, Widget } from "./lab.js";
import { confirm, report } from "./moves.js";

/** @import { Timeline } from "./timeline.js" */

const VERBS = { add: "added", change: "changed", delete: "removed" };

/** @type {(label: string, action: () => Promise<unknown>) => HTMLButtonElement} */
const button = (label, action) => plainButton(label, () => action().catch(report));

/** @param {string} line */
function diffLine(line) {
  const kind = line.startsWith("    +") ? "added" : line.startsWith("    -") ? "removed" : "line";
  return element("div", { class: `zeish-${kind}` }, line);
}

/**
 * A group's id stands for its versions, so the host refuses one that has changed since it was shown.
 * @param {Timeline} timeline
 * @param {HeldGroup} group
 */
async function review(timeline, group) {
  const { text } = await timeline.ask("held_diff", { id: group.id });
  const node = element("div", { class: "zeish-diff zeish-code" }, ...text.split("\n").map(diffLine));
  const buttons = [
    Dialog.cancelButton(),
    Dialog.warnButton({ label: "Discard" }),
    Dialog.okButton({ label: "Apply" }),
  ];
  const choice = await showDialog({
    title: group.path,
    body: new Widget({ node }),
    buttons,
    defaultButton: 0,
  });
  if (choice.button.accept) {
    await timeline.ask(choice.button.label === "Apply" ? "held_apply" : "held_discard", { ids: [group.id] });
  }
}

/**
 * @param {Timeline} timeline
 * @param {string} root
 */
async function grant(timeline, root) {
  const body =
    `Cells in ${root} will change and delete your files, and write code that your tools may run. ` +
    "Undo still takes that back. This is saved in your own zeish.toml.";
  if (await confirm("Trust this project's code with its folder?", body, "Trust")) {
    await timeline.ask("held_grant");
  }
}

export class HeldList extends Widget {
  /** @type {Answers["held"] | null | undefined} */
  #shown;

  constructor() {
    super({ node: element("section", { class: "zeish-held", "aria-label": "Held changes" }) });
  }

  /** @param {Timeline | undefined} timeline */
  display(timeline) {
    const held = timeline?.held;
    if (held === this.#shown) {
      return;
    }
    this.#shown = held;
    this.node.replaceChildren();
    if (!timeline || !held?.count) {
      return;
    }
    const rows = held.groups.map((group) => {
      const row = button("", () => review(timeline, group));
      const count = group.count > 1 ? ` (${group.count})` : "";
      row.className = "zeish-held-change";
      row.append(
        element("span", { class: `zeish-${VERBS[group.verb]}` }, `${group.verb} `),
        code(group.path),
        count,
      );
      return element("li", {}, row, note(group.why));
    });
    const listed = held.groups.reduce((sum, group) => sum + group.count, 0);
    const ids = held.groups.map((group) => group.id);
    /** @param {"held_apply" | "held_discard"} op @param {string} label */
    const all = (op, label) =>
      button(`${label} All`, async () => {
        if (await confirm(`${label} all held changes?`, `There are ${listed}.`, label)) {
          await timeline.ask(op, { ids });
        }
      });
    this.node.append(
      element("h2", {}, `Held Changes (${held.count})`),
      element("ul", {}, ...rows),
      note(listed < held.count ? "`zeish changes` lists the rest." : ""),
      all("held_apply", "Apply"),
      all("held_discard", "Discard"),
      held.mode === "direct" ? "" : button("Trust Project…", () => grant(timeline, held.root)),
    );
  }
}
