// The commands. schemas/zeish-kernel/plugin.json puts them in the toolbars and menus, and gives them keys.

import { continueAs, deleteBranch, isForeign } from "./branch.js";
import { runFromFirstChange } from "./cached.js";
import { stateBefore } from "./cells.js";
import { code, element, table } from "./dom.js";
import { historyIcon, redoIcon, rewindIcon, undoIcon } from "./icons.js";
import { Dialog, InputDialog, showDialog, Widget } from "./lab.js";
import { confirm, move, report } from "./moves.js";
import { openNotebook, openTerminal } from "./opening.js";
import * as words from "./words.js";

/** @import { JupyterFrontEnd } from "@jupyterlab/application" */
/** @import { CommandRegistry } from "@lumino/commands" */
/** @import { HistoryPanel } from "./panel.js" */
/** @import { Timeline } from "./timeline.js" */

/** @typedef {Omit<CommandRegistry.ICommandOptions, "execute" | "isEnabled">} Looks */

export const IN_PALETTE = [
  "undo",
  "redo",
  "rewind-cell",
  "run-from-change",
  "show-history",
  "terminal",
  "help",
].map((id) => `zeish:${id}`);

/**
 * @param {JupyterFrontEnd} app
 * @param {HistoryPanel} panel
 * @param {() => Timeline | undefined} current
 * @returns {string[]} Their ids.
 */
export function addCommands(app, panel, current) {
  /** @type {string[]} */
  const ids = [];

  /**
   * @template Subject
   * @param {string} id
   * @param {Looks} looks
   * @param {(timeline: Timeline) => Subject | false | null | undefined} find What it would act on now.
   * @param {(timeline: Timeline, subject: Subject) => unknown} run
   */
  function add(id, looks, find, run) {
    ids.push(`zeish:${id}`);
    app.commands.addCommand(`zeish:${id}`, {
      ...looks,
      isVisible: () => Boolean(current()?.kernel),
      isEnabled: () => {
        const timeline = current();
        return Boolean(timeline?.kernel && find(timeline));
      },
      execute: async () => {
        const timeline = current();
        const subject = timeline?.kernel && find(timeline);
        try {
          await (subject && run(timeline, subject));
        } catch (error) {
          await report(error);
        }
      },
    });
  }

  /** @type {(label: string, caption: string, icon: Looks["icon"]) => Looks} */
  const looks = (label, caption, icon) => ({ label, caption, icon });

  add(
    "undo",
    looks(
      "Undo Last Cell's Effect",
      "Undo the last cell's effect on variables, files and processes",
      undoIcon,
    ),
    (timeline) => !timeline.moving && timeline.state?.can_undo,
    (timeline) => move(timeline, "undo", {}, "Undoing"),
  );
  add(
    "redo",
    looks("Redo Undone Effect", "Redo: return to the state that the last undo left", redoIcon),
    (timeline) => !timeline.moving && timeline.state?.can_redo,
    (timeline) => move(timeline, "redo", {}, "Redoing"),
  );
  add(
    "rewind-cell",
    looks("Rewind to Before This Cell", "Rewind to before this cell", rewindIcon),
    (timeline) => {
      const cell = timeline.notebook.content.activeCell;
      const step = cell && !timeline.moving && stateBefore(timeline, cell);
      return step !== timeline.here?.id && step;
    },
    (timeline, step) => move(timeline, "rewind", { step }, "Rewinding"),
  );
  add(
    "run-from-change",
    { label: "Run All from the First Change", caption: "Skip the cells whose results can't have changed" },
    (timeline) => !timeline.moving,
    runFromFirstChange,
  );
  add(
    "show-history",
    looks("Show Machine History", "Show the machine's history", historyIcon),
    () => true,
    () => app.shell.activateById(panel.id),
  );
  add(
    "terminal",
    { label: "Open Terminal in the Machine" },
    () => app.commands.hasCommand("terminal:open"),
    (timeline) => openTerminal(app, timeline),
  );
  add("help", { label: "Magics of This Kernel (%zeish)" }, () => true, showHelp);

  add(
    "restore-step",
    { label: "Restore", caption: "Go to the state after this step (Enter)" },
    (timeline) => !timeline.moving && panel.list.selected?.outcome !== "running" && panel.list.selected,
    (timeline, step) =>
      isForeign(timeline, step)
        ? continueAs(timeline, step)
        : move(timeline, "restore", { step: step.id }, `Restoring ${words.name(step)}`),
  );
  add(
    "name-step",
    { label: "Name", caption: "Keep this step's snapshot under a name (F2)" },
    (timeline) =>
      Boolean(panel.list.selected?.saved || panel.list.selected === timeline.here) && panel.list.selected,
    nameStep,
  );
  add(
    "compare-step",
    {
      label: "Compare",
      caption: "Compare this step with another (C)",
      isToggled: () => Boolean(panel.list.compared),
    },
    () => Boolean(panel.list.compared || panel.list.selected?.saved),
    () => {
      panel.toggleComparison();
      app.commands.notifyCommandChanged("zeish:compare-step");
    },
  );
  add(
    "delete-step",
    { label: "Delete", caption: "Delete this step's snapshot (Delete)" },
    () => Boolean(panel.list.selected?.removable || panel.list.selected?.branch) && panel.list.selected,
    (timeline, step) => (isForeign(timeline, step) ? deleteBranch : deleteStep)(timeline, step),
  );
  add(
    "notebook-step",
    { label: "New Notebook from Here", caption: "Open another notebook whose kernel starts from this step" },
    (timeline) =>
      Boolean(panel.list.selected?.saved || panel.list.selected === timeline.here) && panel.list.selected,
    (timeline, step) => openNotebook(app, timeline, step),
  );
  return ids;
}

/** @param {Timeline} timeline */
async function showHelp(timeline) {
  const { introduction, magics } = await timeline.ask("help");
  const rows = magics.map(([usage, does]) => [code(usage), does]);
  const node = element("div", { class: "zeish-help" }, element("p", {}, introduction), table(rows));
  await showDialog({ title: "%zeish", body: new Widget({ node }), buttons: [Dialog.okButton()] });
}

/**
 * @param {Timeline} timeline
 * @param {Step} step
 */
async function nameStep(timeline, step) {
  const label = "A named snapshot stays until you delete it. Use letters, digits, _, . and -";
  const name = (
    await InputDialog.getText({ title: "Name this snapshot", label, okLabel: "Name" })
  ).value?.trim();
  const { text } = name ? await timeline.ask("name", { step: step.id, name }) : {};
  if (text && (await confirm(`Move the name ${name}?`, text, "Move"))) {
    await timeline.ask("name", { step: step.id, name, move: true });
  }
}

/**
 * @param {Timeline} timeline
 * @param {Step} step
 */
async function deleteStep(timeline, step) {
  const body = "This can't be undone. The running machine and the other snapshots stay as they are.";
  if (await confirm(`Delete the snapshot of ${words.name(step)}?`, body, "Delete")) {
    await timeline.ask("delete", { step: step.id });
  }
}
