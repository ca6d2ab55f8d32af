// The dialog in which regions are drawn, moved, named and copied.

import { showPicture } from "./api.js";
import { open } from "./dialogs.js";
import { $, all, cover, make, within } from "./dom.js";

const GRIP_PIXELS = 10;
const SMALLEST = 0.01;
const dialog = $("#region-dialog");
const canvas = $("#canvas");
const [nameBox, edgeBoxes] = [$("#region-name"), all(".edges input", dialog)];
let boxes = [];
let chosen = null;

function draw() {
  all(".box", canvas).forEach((box) => box.remove());
  for (const box of boxes) {
    const shape = make("div", { className: "box", "aria-selected": box === chosen }, box.name && make("span", {}, box.name));
    cover(canvas.appendChild(shape), box.edges);
  }
  $("fieldset", dialog).disabled = !chosen;
  if (document.activeElement !== nameBox) nameBox.value = chosen?.name ?? "";
  edgeBoxes.forEach((input, n) => {
    if (document.activeElement !== input) input.value = chosen ? Math.round(1000 * chosen.edges[n]) / 10 : "";
  });
}

// Return a free name that follows this one: A2 after A1.
function nameAfter(name) {
  const [, stem, digits] = /^(.*?)(\d*)$/.exec(name || "Region 0");
  for (let number = Number(digits || 1) + 1; ; number++) {
    const next = `${digits ? stem : `${stem} `}${String(number).padStart(digits.length, "0")}`;
    if (!boxes.some((box) => box.name.toLowerCase() === next.toLowerCase())) return next;
  }
}

function add(edges) {
  if (boxes.length === 1) boxes[0].name ||= nameAfter("");
  chosen = { name: boxes.length ? nameAfter((chosen ?? boxes.at(-1)).name) : "", edges };
  boxes.push(chosen);
}

// Return edges that are moved as far as the picture allows.
function moved(edges, across, down) {
  const by = [within(-edges[0], across, 1 - edges[2]), within(-edges[1], down, 1 - edges[3])];
  return edges.map((edge, n) => within(0, edge + by[n % 2], 1));
}

// Put a copy beside the chosen region, as far from it as that is from the one that it was copied from.
function copy() {
  const [source, { edges }] = [chosen, chosen];
  const step = source.from ? [0, 1].map((n) => edges[n] - source.from.edges[n]) : [edges[2] - edges[0], 0];
  const fits = edges[2] + step[0] < 1.005 && edges[0] + step[0] > -0.005;
  add(fits ? moved(edges, step[0], step[1]) : moved(edges, Math.min(...boxes.map((box) => box.edges[0])) - edges[0], edges[3] - edges[1]));
  chosen.from = fits ? source : null;
  draw();
}

// A drag moves the edges that it starts on, or the whole region that it starts in, or draws a new one.
canvas.onpointerdown = (down) => {
  if (!$("img", canvas).naturalWidth) return;
  const { x, y, width, height } = canvas.getBoundingClientRect();
  const point = ({ clientX, clientY }) => [within(0, (clientX - x) / width, 1), within(0, (clientY - y) / height, 1)];
  const start = point(down);
  const grip = (edges, n) => Math.min(GRIP_PIXELS / [width, height][n % 2], (edges[2 + (n % 2)] - edges[n % 2]) / 4);
  const holds = ({ edges }) => [0, 1].every((n) => start[n] > edges[n] - grip(edges, n) && start[n] < edges[n + 2] + grip(edges, n));
  let box = [chosen, ...[...boxes].reverse()].find((one) => one && holds(one));
  const before = box?.edges ?? [...start, ...start];
  const held = before.map((edge, n) => (box ? Math.abs(edge - start[n % 2]) < grip(before, n) : n > 1));
  chosen = box ?? chosen;
  $(":focus", dialog)?.blur();
  canvas.setPointerCapture(down.pointerId);
  canvas.onpointermove = (move) => {
    const to = point(move);
    const [a, b, c, d] = before.map((edge, n) => (held[n] ? to[n % 2] : edge));
    const sized = [Math.min(a, c), Math.min(b, d), Math.max(a, c), Math.max(b, d)];
    const edges = held.includes(true) ? sized : moved(before, to[0] - start[0], to[1] - start[1]);
    if ([0, 1].some((n) => edges[n + 2] - edges[n] < Math.max(SMALLEST, 6 / [width, height][n]))) return;
    if (!box) add(edges);
    box = Object.assign(chosen, { edges });
    draw();
  };
  canvas.onlostpointercapture = () => (canvas.onpointermove = null);
  draw();
};
nameBox.oninput = () => {
  chosen.name = nameBox.value;
  draw();
};
edgeBoxes.forEach((input, n) => {
  input.oninput = () => {
    chosen.edges = chosen.edges.map((edge, other) => (other === n ? input.value / 100 : edge));
    draw();
  };
});
$("#region-copy").onclick = copy;
$("#region-add").onclick = () => {
  add([0.4, 0.4, 0.6, 0.6]);
  draw();
};
$("#region-remove").onclick = () => {
  boxes = boxes.filter((box) => box !== chosen);
  chosen = boxes.at(-1) ?? null;
  draw();
};

// `pictureAt` gives the address of the picture at a share of the slider, which a camera has no use for.
export function drawRegions(state, pictureAt, { hasMoved, save }) {
  const [slider, recut] = [$("#region-frame input"), $("#region-recut input")];
  const show = () =>
    showPicture($("img", canvas), pictureAt(Number(slider.value))).catch(() => {
      $(".error", dialog).textContent = "The picture could not be shown. Close this, and try again.";
    });
  boxes = state.regions.map(({ name, edges }) => ({ name, edges, was: edges }));
  chosen = boxes[0] ?? null;
  $("#region-frame").hidden = Boolean(state.camera);
  $("#region-recut").hidden = !(state.regions[0]?.name && state.classes.some((one) => one.examples));
  recut.checked = !hasMoved;
  slider.oninput = show;
  draw();
  open(dialog, () => save({ boxes: boxes.map(({ name, edges, was }) => ({ name, edges, was })), recut: recut.checked }));
  show();
}
