// How steps, sizes and errors are worded.

/** @param {number} bytes */
export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  const amount = bytes / 1024 ** power;
  return `${Number(amount.toFixed(amount < 10 ? 1 : 0))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

const CLOCK = new Intl.DateTimeFormat(undefined, { hour: "numeric", minute: "2-digit" });
const DAY = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric" });

/** @param {Step} step */
export function time(step) {
  const date = new Date(1000 * step.began);
  return (date.toDateString() === new Date().toDateString() ? CLOCK : DAY).format(date);
}

/** @param {number} seconds */
export function moment(seconds) {
  const date = new Date(1000 * seconds);
  return `${date.toDateString() === new Date().toDateString() ? "Today" : DAY.format(date)} ${CLOCK.format(date)}`;
}

/** @param {Step} step */
export function title(step) {
  if (step.kind === "restart") {
    return "A new Python";
  }
  return step.kind === "start" || !step.label ? "The kernel's start" : step.label;
}

/** @param {Step} step */
export const number = (step) => (step.outcome === "running" ? "[*]" : step.count ? `[${step.count}]` : "");

/** @param {Step} step */
export function name(step) {
  const own = step.names[0] ?? (number(step) || title(step).toLowerCase());
  return step.branch ? `${number(step) || "a step"} of ${step.branch}` : own;
}

/** @param {unknown} error */
export const cause = (error) => (error instanceof Error ? error.message : String(error));
