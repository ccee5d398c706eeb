// Ties a notebook's cells to the steps that they made.

/** @import { Cell, ICodeCellModel } from "@jupyterlab/cells" */
/** @import { Timeline } from "./timeline.js" */

const REWOUND = "zeish-rewound";
const DIFFERS = "zeish-differs";

/**
 * A cell's number tells its last run from its others, and from one that a saved notebook shows.
 * @param {Cell} cell
 */
function runOf(cell) {
  return `${cell.model.id} ${/** @type {ICodeCellModel} */ (cell.model).executionCount}`;
}

/**
 * The id of the step in whose state a cell last ran.
 * @param {Timeline} timeline
 * @param {Cell} cell
 */
export function stateBefore(timeline, cell) {
  const run = runOf(cell);
  /** @param {Step} step */
  const made = (step) =>
    step.outcome === "running" ? step.cell === cell.model.id : `${step.cell} ${step.count}` === run;
  /** @param {Step} step */
  const saw = (step) => step.passed.some((passed) => passed.join(" ") === run);
  const shown = timeline.state?.steps.findLast((step) => (made(step) && !step.repeats) || saw(step));
  if (!shown || !made(shown)) {
    return shown?.id;
  }
  return (
    [...timeline.steps.values()].find((step) => step.repeats === shown.id && timeline.branch.has(step.id)) ??
    shown
  ).parent;
}

/**
 * Keep a mark on each cell whose output shows a run that the machine no longer has behind it, or has only
 * as a replay that may differ.
 * @param {Timeline} timeline
 */
export function markRewound(timeline) {
  const mark = () => {
    const steps = [...timeline.steps.values()];
    const held = new Map(
      steps
        .filter(({ id, moved }) => moved || timeline.branch.has(id))
        .map((step) => [step.repeats || step.id, step]),
    );
    // Numbers repeat after a restart or an undo, and the page shows the last run that the user asked for.
    const byUser = steps.filter((step) => !step.repeats);
    const shown = new Map(byUser.map((step) => [`${step.cell} ${step.count}`, step.id]));
    for (const cell of timeline.notebook.content.widgets) {
      const id = shown.get(runOf(cell));
      cell.toggleClass(REWOUND, id !== undefined && !held.has(id));
      cell.toggleClass(DIFFERS, held.get(id ?? "")?.differs ?? false);
    }
  };
  timeline.changed.connect(mark);
  // A cell that is moved gets a new widget.
  timeline.notebook.model?.cells.changed.connect(() => requestAnimationFrame(mark));
}
