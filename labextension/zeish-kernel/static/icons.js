import { LabIcon } from "./lab.js";

/**
 * @param {string} name
 * @param {string} path
 */
function icon(name, path) {
  const line = 'stroke="#616161" stroke-width="2" stroke-linecap="round" stroke-linejoin="round"';
  const drawing = `<path class="jp-icon3" ${line} d="${path}"/>`;
  return new LabIcon({
    name: `zeish:${name}`,
    svgstr: `<svg xmlns="http://www.w3.org/2000/svg" width="16" fill="none" viewBox="0 0 24 24">${drawing}</svg>`,
  });
}

const DOT = "a2.5 2.5 0 1 0 .01 0";

export const historyIcon = icon(
  "history",
  `M7 2.5${DOT}M7 16.5${DOT}M18 5.5${DOT}M7 7.5v9M18 10.5c0 4-7 2-10 6`,
);
export const undoIcon = icon("undo", "M9 4 4 9l5 5M4 9h10a5.5 5.5 0 0 1 0 11h-3");
export const redoIcon = icon("redo", "M15 4l5 5-5 5M20 9H10a5.5 5.5 0 0 0 0 11h3");
export const rewindIcon = icon("rewind", "M4 4v5h5M4.5 9a8 8 0 1 1-.3 5M12 8v4.5l3 1.5");
