// What the user can do with the work of a notebook's clone.

import { button, element, note } from "./dom.js";
import { Notification } from "./lab.js";
import { confirm, move, NOTICE_MS, report } from "./moves.js";

/** @import { Timeline } from "./timeline.js" */

/**
 * Whether the kernel has never been in its state.
 * @param {Timeline} timeline
 * @param {Step} step
 */
export const isForeign = (timeline, step) => Boolean(step.branch) && !timeline.branch.has(step.id);

/**
 * @param {Timeline} timeline
 * @param {Step} step
 */
export async function continueAs(timeline, step) {
  const body =
    "This kernel takes on that machine, with its variables, files and processes, which then have this " +
    "kernel's rights. Undo comes back.";
  if (await confirm(`Continue as ${step.branch}?`, body, "Continue")) {
    await move(timeline, "restore", { step: step.id }, `Continuing as ${step.branch}`);
  }
}

/**
 * @param {Timeline} timeline
 * @param {Step} step
 */
export async function deleteBranch(timeline, step) {
  const body = "Its steps, snapshots and held changes go. This kernel and the project stay as they are.";
  if (await confirm(`Delete the branch ${step.branch}?`, body, "Delete")) {
    await timeline.ask("delete_branch", { branch: step.branch });
  }
}

/**
 * They go below the active cell, and none is run.
 * @param {Timeline} timeline
 * @param {Step} step
 */
async function insertCells(timeline, step) {
  const { cells } = await timeline.ask("cells", { step: step.id });
  const notebook = timeline.notebook.content;
  const at = notebook.activeCellIndex + 1;
  notebook.model?.sharedModel.insertCells(
    at,
    cells.map((source) => ({ cell_type: "code", source })),
  );
  notebook.activeCellIndex = cells.length ? at : at - 1;
  const text = `Inserted ${cells.length} of the cells of ${step.branch}: those that led here without an error.`;
  Notification.info(text, { autoClose: NOTICE_MS });
}

/**
 * @param {Timeline} timeline
 * @param {Step} step
 * @param {() => void} compare
 */
export function branchActions(timeline, step, compare) {
  /** @type {(label: string, action: typeof insertCells) => Node} */
  const acting = (label, action) => button(label, () => action(timeline, step).catch(report));
  return element(
    "div",
    { class: "zeish-branch", role: "group", "aria-label": "The branch" },
    note(`A clone of this notebook ran this, in the branch ${step.branch}.`),
    step.saved && button("Compare with Present", compare),
    acting("Insert Cells", insertCells),
    step.saved && isForeign(timeline, step) && acting("Continue as It", continueAs),
    acting("Delete Branch", deleteBranch),
  );
}
