// All that it shows may come from a guest or a client, and so is only ever set as text.

/**
 * @typedef {{sandbox_id: string, template_id: string, state: string, memory_mb: number, end_at: string | null,
 *   metadata: Record<string, string>, went_back_to: string | null}} Sandbox
 * @typedef {{cpu_used_pct: number, mem_used: number, disk_used: number}} Metrics
 * @typedef {{snapshot_id: string, names: string[], created_at: string}} Snapshot
 * @typedef {string | Node[]} Cell
 */

export {}; // a module, which may await

const REFRESH_MS = 3000;
let key = sessionStorage.getItem("key");
let logged = "";
let refreshes = 0;
/** Whether the problem that shows is a refresh's, which the next one may clear. */
let isPassing = false;
/** @type {Map<string, Metrics>} */
const metrics = new Map();
/** @type {Map<string, string>} */
const shown = new Map();

/** @param {string} id */
const part = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @param {string} path */
async function ask(path, method = "GET") {
  const response = await fetch(`api/v1${path}`, { method, headers: { Authorization: `Bearer ${key}` } });
  const body = await response.json();
  if (response.status === 401) setKey(null);
  if (!response.ok) throw new Error(body.error.message);
  return body;
}

/** @param {string} path */
async function list(path) {
  const items = [];
  for (let after = ""; ; ) {
    const page = await ask(`${path}?limit=1000${after}`);
    items.push(...page.items);
    if (!page.next_token) return items;
    after = `&next_token=${encodeURIComponent(page.next_token)}`;
  }
}

/** @param {number} bytes */
function size(bytes) {
  const [unit, power] = bytes < 2 ** 30 ? ["MiB", 20] : ["GiB", 30];
  return `${Number((bytes / 2 ** power).toFixed(1))} ${unit}`;
}

/** @param {string | null} time */
const when = (time) => (time ? new Date(time).toLocaleString() : "");

/** @param {unknown} problem */
function tell(problem, passing = false) {
  part("problem").textContent = problem instanceof Error ? problem.message : "";
  isPassing = passing;
}

/**
 * @param {string} label
 * @param {() => Promise<unknown> | void} act
 */
function button(label, act) {
  const made = document.createElement("button");
  made.textContent = label;
  made.onclick = async () => {
    made.disabled = true;
    await Promise.resolve(act()).then(() => tell(null), tell);
    made.disabled = false;
    await refresh();
  };
  return made;
}

/**
 * A table that hasn't changed is left alone, with its selection.
 * @param {string} id
 * @param {string[]} heads
 * @param {Cell[][]} rows
 */
function fill(id, heads, rows) {
  const text = JSON.stringify(rows);
  if (shown.get(id) === text) return;
  shown.set(id, text);
  /** @type {(tag: string, cells: Cell[]) => Node} */
  const line = (tag, cells) => {
    const row = document.createElement("tr");
    for (const cell of cells) row.appendChild(document.createElement(tag)).append(...[cell].flat());
    return row;
  };
  const lines = rows.length
    ? [line("th", heads), ...rows.map((row) => line("td", row))]
    : [line("td", ["None."])];
  part(id).replaceChildren(...lines);
}

/** @param {Sandbox} box */
function sandboxRow(box) {
  const id = box.sandbox_id;
  const use = box.state === "running" ? metrics.get(id) : undefined;
  const actions = [
    button("Log", () => void (logged = id)),
    ...(box.state === "running" ? [button("Pause", () => ask(`/sandboxes/${id}/pause`, "POST"))] : []),
    button("Kill", async () => {
      if (confirm(`Kill sandbox ${id}? Its memory and its files are lost.`))
        await ask(`/sandboxes/${id}`, "DELETE");
    }),
  ];
  return [
    id,
    box.template_id,
    box.state + (box.went_back_to ? `, went back to ${when(box.went_back_to)}` : ""),
    use ? `${use.cpu_used_pct}%` : "",
    (use ? `${size(use.mem_used)} of ` : "") + size(box.memory_mb * 2 ** 20),
    use ? size(use.disk_used) : "",
    when(box.end_at),
    Object.entries(box.metadata)
      .map((pair) => pair.join("="))
      .join("\n"),
    actions,
  ];
}

/**
 * It takes the readings that the server already has, so that no stuck guest holds the page up.
 * @param {Sandbox[]} boxes
 */
async function readMetrics(boxes) {
  for (const { sandbox_id: id } of boxes.filter((box) => box.state === "running")) {
    const readings = await ask(`/sandboxes/${id}/metrics/history?start=${Date.now() / 1000 - 60}`).catch(
      () => [],
    );
    if (readings.length) metrics.set(id, readings.at(-1));
  }
}

/** @returns {Promise<Sandbox[]>} */
async function refresh() {
  const number = ++refreshes;
  if (!key) return [];
  try {
    const [usage, boxes, snapshots, entries] = await Promise.all([
      ask("/usage"),
      list("/sandboxes"),
      /** @type {Promise<Snapshot[]>} */ (list("/snapshots")),
      logged ? ask(`/sandboxes/${logged}/logs`).catch(() => null) : null,
    ]);
    if (number !== refreshes || !key) return boxes;
    part("tenant").textContent = usage.tenant;
    part("usage").textContent = [
      `${usage.machines} of ${usage.max_machines} machines`,
      `${size(usage.memory)}${usage.max_memory ? ` of ${size(usage.max_memory)}` : ""} of memory`,
      `${size(usage.storage)} of ${size(usage.max_storage)} stored.`,
    ].join(", ");
    const heads = ["Id", "Template", "State", "CPU", "Memory", "Disk", "Ends", "Metadata", ""];
    fill("sandboxes", heads, boxes.map(sandboxRow));
    fill(
      "snapshots",
      ["Id", "Names", "Taken", "Stores"],
      snapshots.map((one) => [
        one.snapshot_id,
        one.names.join(", "),
        when(one.created_at),
        size(usage.snapshots[one.snapshot_id] ?? 0),
      ]),
    );
    part("logged").textContent = logged;
    part("log").hidden = !entries;
    /** @type {{timestamp: string, kind: string, text: string}[]} */
    const lines = entries ?? [];
    fill(
      "entries",
      ["Time", "Kind", "Text"],
      lines.map((one) => [when(one.timestamp), one.kind, one.text]),
    );
    part("main").hidden = false;
    part("login").hidden = true;
    if (isPassing) tell(null);
    return boxes;
  } catch (problem) {
    tell(problem, true);
    return [];
  }
}

/** @param {string | null} given */
function setKey(given) {
  key = given;
  logged = "";
  if (given) return sessionStorage.setItem("key", given);
  sessionStorage.removeItem("key");
  shown.clear();
  for (const id of ["tenant", "usage", "sandboxes", "snapshots", "entries"]) part(id).replaceChildren();
  part("main").hidden = true;
  part("login").hidden = false;
}

part("login").onsubmit = (event) => {
  const input = /** @type {HTMLInputElement} */ (part("key"));
  event.preventDefault();
  setKey(input.value.trim());
  input.value = "";
  void refresh();
};
part("forget").onclick = () => setKey(null);

/** @type {Promise<unknown> | null} */
let reading = null;
for (; ; await new Promise((resolve) => setTimeout(resolve, REFRESH_MS))) {
  if (document.hidden) continue;
  const boxes = await refresh();
  reading ??= readMetrics(boxes).finally(() => (reading = null));
}
