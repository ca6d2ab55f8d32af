// The dialogs for a class, a question and the token, and what every dialog shares.

import { $, all, say } from "./dom.js";

for (const button of all("[data-close]")) button.onclick = () => button.closest("dialog").close();

// Run a dialog's action. It closes on success, and otherwise shows why not.
async function attempt(dialog, action) {
  if (dialog.dataset.busy) return;
  dialog.dataset.busy = "yes";
  try {
    await action();
    dialog.close();
  } catch (error) {
    $(".error", dialog).textContent = error.message;
  }
  delete dialog.dataset.busy;
}

export function open(dialog, submit) {
  $(".error", dialog).textContent = "";
  $("form", dialog).onsubmit = (event) => {
    event.preventDefault();
    attempt(dialog, submit);
  };
  dialog.showModal();
}

// Edit a class, or add one if none is given.
export function editClass(one, readsNames, change) {
  const dialog = $("#class-dialog");
  const { label, description } = $("form", dialog).elements;
  $("h2", dialog).textContent = one ? "Edit class" : "Add a class";
  [label.value, description.value] = [one?.name ?? "", one?.description ?? ""];
  $("#describing").hidden = !(one && readsNames);
  $("#merging").hidden = $("#class-remove").hidden = !one;
  $("#class-remove").onclick = () => attempt(dialog, () => change({ kind: "remove", key: one.key }));
  const edit = () => ({ kind: "edit", key: one.key, was: [one.name, one.description], description: description.value });
  open(dialog, () => change({ ...(one ? edit() : { kind: "add" }), name: label.value }));
}

// Ask a question, and return whether the answer was yes.
export function agree(question) {
  const dialog = $("#question-dialog");
  $("h2", dialog).textContent = question;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true }));
}

export function askForToken() {
  const dialog = $("#token-dialog");
  $("form", dialog).onsubmit = (event) => {
    event.preventDefault();
    // A header can hold only ASCII, and so can a token.
    sessionStorage.setItem("token", event.target.elements.token.value.trim().replace(/[^ -~]/g, "?"));
    location.reload();
  };
  say($(".error", dialog), sessionStorage.getItem("token") && "That token is wrong. Try again.");
  if (!dialog.open) dialog.showModal();
}
