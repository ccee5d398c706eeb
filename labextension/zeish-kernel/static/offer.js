// A bar above a notebook, which offers the state in which its last kernel ended.

import { button, code, element } from "./dom.js";
import { Widget } from "./lab.js";
import { move, report } from "./moves.js";
import { moment } from "./words.js";

/** @import { Timeline } from "./timeline.js" */

const HEIGHT = 40;

/**
 * @param {Timeline} timeline
 * @param {Offer} offer
 */
function contents(timeline, offer) {
  const decline = button(offer.kept ? "Start Afresh" : "Dismiss", () =>
    timeline.ask("decline").catch(report),
  );
  if (!offer.kept) {
    const text = `The state in which the last kernel ended (${moment(offer.time)}) is no longer kept.`;
    return [element("span", {}, text), decline];
  }
  const accept = button("Continue where you left off", () => move(timeline, "resume", {}, "Continuing"));
  accept.classList.add("jp-mod-accept");
  const where = element("span", { title: offer.where }, `${moment(offer.time)}, `, code(offer.where));
  return [accept, where, decline];
}

/** @param {Timeline} timeline */
export function showOffer(timeline) {
  const header = timeline.notebook.contentHeader;
  /** @type {import("@lumino/widgets").Widget | undefined} */
  let bar;
  timeline.changed.connect(() => {
    const offer = timeline.state?.offer;
    if (offer && !bar) {
      const attributes = { class: "zeish-offer", role: "region", "aria-label": "The last kernel" };
      bar = new Widget({ node: element("div", attributes, ...contents(timeline, offer)) });
      bar.node.style.minHeight = `${HEIGHT}px`; // the header's layout reads it, perhaps before the style sheet has come
      header.addWidget(bar);
    } else if (!offer) {
      bar?.dispose();
      bar = undefined;
    }
  });
}
