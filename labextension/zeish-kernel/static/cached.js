// Run All from the first change.

import { NotebookActions } from "./lab.js";
import { move } from "./moves.js";
import { codeCells, outputsOf, show } from "./outputs.js";

/** @import { Timeline } from "./timeline.js" */

/** @param {Timeline} timeline */
export async function runFromFirstChange(timeline) {
  const { content, sessionContext } = timeline.notebook;
  const cells = codeCells(timeline);
  const sources = cells.map(({ model }) => ({
    id: model.id,
    code: model.sharedModel.getSource(),
    tags: model.getMetadata("tags"),
  }));
  const { steps } = (await move(timeline, "skip", { cells: sources }, "Looking for the first change")) ?? {};
  if (!steps) {
    return;
  }
  const displays = new Map();
  const kept = await Promise.all(steps.map((step) => (step ? timeline.ask("output", { step }) : null)));
  const shown = kept.map(
    (one) => one && outputsOf({ ...one, outputs: one.outputs?.filter(({ note }) => !note) }, displays),
  );
  shown.forEach((outputs, at) => outputs && show(cells[at], outputs, kept[at]?.count ?? null));
  if (!steps.some(Boolean) && !["start", "restart"].includes(timeline.here?.kind ?? "")) {
    await sessionContext.restartKernel();
  }
  await NotebookActions.runCells(content, cells.slice(steps.length), sessionContext);
}
