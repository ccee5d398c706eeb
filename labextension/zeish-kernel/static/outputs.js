// Gives cells the output that the host has kept: what they printed while this page was away, or in an earlier run.

import { sleep } from "./timeline.js";

/** @import { CodeCell } from "@jupyterlab/cells" */
/** @import { IOutput } from "@jupyterlab/nbformat" */
/** @import { Timeline } from "./timeline.js" */

const FOLLOW_MS = 500;
const KINDS = ["stream", "error", "display_data", "execute_result"];
const CUT = {
  output_type: "stream",
  name: "stderr",
  text: "[The start of this output is no longer kept.]\n",
};

/** Two views of a notebook share their cells, and one follows for both. */
const followed = new WeakSet();

/** @param {Timeline} timeline */
export const codeCells = (timeline) =>
  /** @type {CodeCell[]} */ (timeline.notebook.content.widgets.filter((cell) => cell.model.type === "code"));

/**
 * As a notebook holds them.
 * @param {Answers["output"]} kept
 * @param {Map<unknown, any[]>} displays Those of earlier cells, which this one may update.
 * @returns {IOutput[]}
 */
export function outputsOf(kept, displays = new Map()) {
  const outputs = (kept.outputs ?? []).flatMap(({ kind, content: { transient, ...content } }) => {
    const [id, output] = [transient?.display_id, { ...content, output_type: kind }];
    if (!KINDS.includes(kind)) {
      displays.get(id)?.forEach((shown) => (shown.data = content.data));
      return [];
    }
    if (id) {
      displays.set(id, [...(displays.get(id) ?? []), output]);
    }
    return [output];
  });
  return kept.cut ? [CUT, ...outputs] : outputs;
}

/**
 * @param {CodeCell} cell
 * @param {IOutput[]} outputs
 * @param {number | null} count Null while it runs.
 */
export function show(cell, outputs, count) {
  cell.model.trusted = true; // as for a fresh output, since the relay has screened these too
  cell.model.outputs.fromJSON(outputs);
  cell.model.executionCount = count;
  cell.model.executionState = count === null ? "running" : "idle";
}

/**
 * @param {Timeline} timeline
 * @param {CodeCell} cell
 * @param {string} step
 */
async function follow(timeline, cell, step) {
  const { code } = await timeline.ask("code", { step });
  const [source, future] = [cell.model.sharedModel.getSource(), cell.outputArea.future];
  // Of a long cell, a killed kernel's history has only the start.
  const isSame = code === source || (code.length >= 500 && source.startsWith(code));
  for (let version; isSame && !cell.isDisposed; await sleep(FOLLOW_MS)) {
    /** @type {Answers["output"]} */
    const kept = await timeline.ask("output", { step, version: future ? undefined : version });
    if (cell.outputArea.future !== future) {
      return; // the user has run it again
    }
    // A request of this page's own still gets its new output, so that one is only made whole at its end.
    if (kept.outputs && !(future && (kept.running || kept.cut))) {
      show(cell, outputsOf(kept), kept.running ? null : kept.count || null);
    }
    if (!kept.running) {
      return;
    }
    version = kept.version;
  }
}

/**
 * For each cell that was sent before this page came or came back, and that hadn't ended when the page last knew of it.
 * @param {Timeline} timeline
 */
export async function fillInMissed(timeline) {
  const { context, sessionContext } = timeline.notebook;
  if (followed.has(context)) {
    return;
  }
  followed.add(context);
  let [came, heard] = [Date.now(), 0];
  await context.ready;
  let knew = Date.parse(context.contentsModel?.last_modified ?? "");
  const handled = new Set();

  sessionContext.iopubMessage.connect(() => (heard = Date.now()));
  sessionContext.connectionStatusChanged.connect((_, status) => {
    if (status === "connecting" && heard) {
      [came, knew] = [Date.now(), heard];
      handled.clear();
    }
  });
  timeline.changed.connect(() => {
    const latest = new Map(
      timeline.state?.steps.filter((step) => !step.repeats).map((step) => [step.cell, step]),
    );
    for (const cell of context.model.collaborative ? [] : codeCells(timeline)) {
      const step = latest.get(cell.model.id);
      if (step && !handled.has(step.id) && 1000 * step.asked < came) {
        handled.add(step.id);
        if (!step.ended || 1000 * step.ended > knew) {
          follow(timeline, cell, step.id).catch(() => handled.delete(step.id));
        }
      }
    }
  });
}
