"use strict";
// Making elements. The kernel's names and source only ever reach the page as text nodes.

const $ = (id) => document.getElementById(id);
const all = (id, selector) => [...$(id).querySelectorAll(selector)];
const percent = (share) => `${Math.round(100 * share)}%`;
const grouped = (number) => Math.round(number).toLocaleString("en");
const plain = (text) => text.replaceAll("`", "");

function make(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** Text in which `names` are set as code. */
const prose = (text) => text.split("`").map((part, n) => (n % 2 ? make("code", {}, part) : part));

function swatch(colour, className = "") {
  const node = make("i", { className });
  node.style.background = colour;
  return node;
}

/** Gives the class to the nodes that pass a test, and takes it from the others. */
function mark(nodes, className, test) {
  [...nodes].forEach((node, n) => node.classList.toggle(className, Boolean(test(n, node))));
}

/** Scrolls a panel, and not the page, if a part of it is out of sight. */
function reveal(panel, part) {
  if (!part) return;
  const box = part.getBoundingClientRect(), view = panel.getBoundingClientRect();
  const shift = (start, end) => (box[start] < view[start] || box[end] > view[end] ? (box[start] + box[end] - view[start] - view[end]) / 2 : 0);
  panel.scrollBy(shift("left", "right"), shift("top", "bottom"));
}
