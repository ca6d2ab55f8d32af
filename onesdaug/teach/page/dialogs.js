// The dialogs: a class, the region, an enlarged image and the token.

import { showPicture } from "./api.js";
import { $, all } from "./dom.js";

for (const button of all("[data-close]")) button.onclick = () => button.closest("dialog").close();

// Run a dialog's action. It closes on success, and otherwise shows why not.
async function attempt(dialog, action) {
  const buttons = all("button", dialog);
  buttons.forEach((button) => (button.disabled = true));
  try {
    await action();
    dialog.close();
  } catch (error) {
    $(".error", dialog).textContent = error.message;
  }
  buttons.forEach((button) => (button.disabled = false));
}

function open(dialog, submit) {
  $(".error", dialog).textContent = "";
  $("form", dialog).onsubmit = (event) => {
    event.preventDefault();
    attempt(dialog, submit);
  };
  dialog.showModal();
}

function showLarge(dialog, id, query) {
  const [picture, error] = [$("img", dialog), $(".error", dialog)];
  error.textContent = "";
  picture.onerror = () => (error.textContent = "The picture could not be shown. Close this, and try again.");
  showPicture(picture, id, { large: true, ...query });
}

// Edit a class, or add one if none is given.
export function editClass(one, readsNames, change) {
  const dialog = $("#class-dialog");
  const { label, description } = $("form", dialog).elements;
  $("h2", dialog).textContent = one ? "Edit class" : "Add a class";
  [label.value, description.value] = [one?.name ?? "", one?.description ?? ""];
  $("#describing").hidden = !(one && readsNames);
  $("#merging").hidden = $("#class-remove").hidden = !one;
  $("#class-remove").onclick = () =>
    attempt(dialog, () => change("remove", { name: one.name }, `Removed ${one.name}. Undo brings it back.`));
  open(dialog, () =>
    one
      ? change("edit", { name: one.name, new_name: label.value, description: description.value }, "Saved.")
      : change("add", { name: label.value }, "Added."),
  );
}

export function drawRegion(id, region, save) {
  const [dialog, canvas] = [$("#region-dialog"), $("#canvas")];
  const inputs = all("input", dialog);
  const edges = () => inputs.map((input) => input.value / 100);
  const draw = () => {
    const [left, top, right, bottom] = edges();
    $("i", canvas).style.inset = [top, 1 - right, 1 - bottom, left].map((edge) => `${100 * edge}%`).join(" ");
  };
  const set = (values) => {
    inputs.forEach((input, n) => (input.value = Math.round(1000 * values[n]) / 10));
    draw();
  };
  const point = ({ clientX, clientY }) => {
    const box = canvas.getBoundingClientRect();
    return [(clientX - box.x) / box.width, (clientY - box.y) / box.height].map((v) => Math.max(0, Math.min(v, 1)));
  };
  canvas.onpointerdown = (down) => {
    if (!$("img", canvas).naturalWidth) return;
    const [x, y] = point(down);
    canvas.setPointerCapture(down.pointerId);
    canvas.onpointermove = (move) => {
      const [toX, toY] = point(move);
      set([Math.min(x, toX), Math.min(y, toY), Math.max(x, toX), Math.max(y, toY)]);
    };
    canvas.onlostpointercapture = () => (canvas.onpointermove = null);
  };
  inputs.forEach((input) => (input.oninput = draw));
  $("#region-whole").onclick = () => set([0, 0, 1, 1]);
  showLarge(dialog, id, { whole: true });
  set(region ?? [0, 0, 1, 1]);
  open(dialog, () => save(edges()));
}

export function enlarge({ id, name }, region) {
  const dialog = $("#zoom-dialog");
  $("img", dialog).alt = name;
  showLarge(dialog, id, { region });
  dialog.showModal();
}

export function askForToken() {
  const dialog = $("#token-dialog");
  $("form", dialog).onsubmit = (event) => {
    event.preventDefault();
    sessionStorage.setItem("token", event.target.elements.token.value.trim());
    location.reload();
  };
  if (!dialog.open) dialog.showModal();
}
