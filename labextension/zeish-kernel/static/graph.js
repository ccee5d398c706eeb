// Lays the timeline out in lanes, newest first. The branch that leads to the present has the first lane.

import { shape } from "./dom.js";

export const ROW_HEIGHT = 44;
const LANE_WIDTH = 12;
const MOST_LANES = 8;

/**
 * @typedef {object} Rails What one row draws.
 * @property {number} lane Where its dot is.
 * @property {number[]} children The lanes that come down into the dot.
 * @property {number} parent The lane in which it goes on, or -1.
 * @property {number[]} passing
 */

/**
 * @param {Step[]} steps
 * @param {Set<string>} branch
 * @returns {Rails[]}
 */
export function layOut(steps, branch) {
  /** @type {(string | null)[]} the step that each lane leads to */
  const lanes = [null];
  /** @param {(step: string | null) => boolean} wanted */
  const where = (wanted) => lanes.flatMap((step, lane) => (wanted(step) ? [lane] : []));
  return steps.map((step) => {
    const children = where((other) => other === step.id);
    children.forEach((lane) => (lanes[lane] = null));
    const passing = where(Boolean);
    const free = lanes.indexOf(null, 1);
    const lane = branch.has(step.id) ? 0 : (children[0] ?? (free < 0 ? lanes.length : free));
    const shared = lane > 0 && step.parent ? lanes.indexOf(step.parent) : -1;
    const parent = !step.parent ? -1 : shared < 0 ? lane : shared;
    if (parent >= 0) {
      lanes[parent] = step.parent;
    }
    return { lane, children, parent, passing };
  });
}

/** @param {number} lane */
const x = (lane) => 12 + LANE_WIDTH * Math.min(lane, MOST_LANES - 1);

/** @param {Rails} rails */
export function draw({ lane, children, parent, passing }) {
  const middle = ROW_HEIGHT / 2;
  /** @type {(from: number, top: number, to: number, bottom: number) => Element} */
  const rail = (from, top, to, bottom) =>
    shape("path", {
      class: from === 0 && to === 0 ? "zeish-rail zeish-trunk" : "zeish-rail",
      d: `M${x(from)} ${top}C${x(from)} ${(top + bottom) / 2} ${x(to)} ${(top + bottom) / 2} ${x(to)} ${bottom}`,
    });
  const width = x(Math.max(lane, parent, ...children, ...passing)) + 10;
  return shape(
    "svg",
    { width: `${width}`, height: `${ROW_HEIGHT}`, "aria-hidden": "true" },
    ...passing.map((other) => rail(other, 0, other, ROW_HEIGHT)),
    ...children.map((other) => rail(other, 0, lane, middle)),
    parent >= 0 && rail(lane, middle, parent, ROW_HEIGHT),
    shape("circle", { class: "zeish-dot", cx: `${x(lane)}`, cy: `${middle}`, r: "4.5" }),
  );
}
