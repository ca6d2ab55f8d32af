// The teaching page: where the user is, and what each key and button does.

import { call, request } from "./api.js";
import { askForToken, drawRegion, editClass, enlarge } from "./dialogs.js";
import { $, all, counted, make, say, toast } from "./dom.js";
import { Grid } from "./grid.js";
import { showPanels } from "./panels.js";

const POLL_MS = 1000;
const NOTHING = { pages: 1, images: [] };
const grid = new Grid($("#grid"), showBar);
const undoable = JSON.parse(sessionStorage.getItem("undo") ?? "[]");
let place = { view: "ask", name: "", page: 0 };
let listing = NOTHING;
let state;
let hasFailed = false; // Whether the last refresh failed, so that pictures may be missing too.
let queue = Promise.resolve();

const isQuestion = () => ["ask", "check"].includes(place.view);
const hasGuess = ({ guess }) => guess && guess !== "unknown";

// Run tasks one after another, so that quick keys reach the server in the order they were pressed.
function inTurn(task) {
  const result = queue.then(task);
  queue = result.catch(() => {});
  return result;
}

async function list() {
  if (place.view === "finish") return NOTHING;
  // A set of questions stays until it is answered. Only its guesses change.
  const kept = isQuestion() ? listing.images.map(({ id }) => ["id", id]) : [];
  if (kept.length) {
    const found = await call(`/images?${new URLSearchParams([["view", place.view], ...kept])}`);
    const images = found.images.filter(({ label, skipped }) => !label && !skipped);
    if (images.length) return { pages: 1, images };
  }
  return call(`/images?${new URLSearchParams({ ...place, page: String(place.page) })}`);
}

async function refresh(isForced) {
  try {
    const [before, after] = [state, await call("/state")];
    if (before && `${before.region}` !== `${after.region}`) clear();
    const isBack = hasFailed || before?.run !== after.run;
    const isStale = isBack || before.version !== after.version;
    const hasGrown = before?.images !== after.images || before.reading.finished !== after.reading.finished;
    // While the heap is still being read, images must not move under the user's hand.
    const mayGrow = !listing.images.length || (after.reading.finished && !isQuestion());
    state = after;
    if (isForced || isStale || (hasGrown && mayGrow)) listing = await list();
    if (isBack) grid.forgetPictures();
    hasFailed = false;
    place.page = Math.min(place.page, listing.pages - 1);
    say($("#trouble"), state.failure);
    showPanels(state, place, listing, { go, label: labelAs, edit: (one) => editClass(one, state.reads_names, change) });
    $("#grid").classList.toggle("few", isQuestion());
    grid.show(listing.images, { region: state.region, hidesGuesses: place.view === "check" });
  } catch (error) {
    hasFailed = true;
    if (error.status === 401) askForToken();
    else say($("#trouble"), error.message);
  }
}

function clear() {
  listing = NOTHING;
  grid.reset();
}

function go(view, name = "", page = 0) {
  return inTurn(async () => {
    place = { view, name, page };
    clear();
    await refresh(true);
    $("main").scrollTop = 0;
    grid.focus();
  });
}

function remember() {
  sessionStorage.setItem("undo", JSON.stringify(undoable.slice(-100)));
  $("#undo").disabled = !undoable.length;
}

// Send a change, which is on disk when the reply comes.
async function send(action, body) {
  document.body.classList.add("busy");
  try {
    const token = await call(`/${action}`, body);
    if (token) undoable.push(token);
  } finally {
    remember();
    document.body.classList.remove("busy");
  }
}

function change(action, body, done) {
  return inTurn(async () => {
    await send(action, body);
    if (["edit", "remove"].includes(action) && place.name === body.name) place = { view: "unsure", name: "", page: 0 };
    toast(done);
    await refresh(true);
  });
}

// Label the chosen images by `choose`, or skip those for which it gives null.
function decide(choose) {
  const [images, check] = [grid.targets, place.view === "check"];
  if (!images.length) return;
  grid.leave(images.map(({ id }) => id));
  inTurn(async () => {
    for (const [label, group] of Map.groupBy(images, choose)) {
      await send(label === null ? "skip" : "label", { ids: group.map(({ id }) => id), label: label ?? "", check });
      toast(`${counted(group.length, "image")} ${label === null ? "skipped" : `labelled ${label}`}.`);
    }
  })
    .catch((error) => toast(`Not saved. ${error.message}`, true))
    .then(() => inTurn(() => refresh(true)));
}

const labelAs = (name) => decide(() => name);
const skip = () => decide(() => null);
const accept = () => $("#accept").disabled || $("#accept").hidden || decide(({ guess }) => guess);
const zoom = () => grid.targets.length && enlarge(grid.targets[0], state.region);

function undo() {
  inTurn(async () => {
    if (!undoable.length) return;
    await send("undo", { token: undoable.pop() });
    toast("Undone.");
    if (isQuestion()) listing = NOTHING;
    await refresh(true);
  }).catch((error) => toast(error.message, true));
}

function showBar() {
  const { targets } = grid;
  $("#bar").hidden = !targets.length;
  $("#chosen").textContent = counted(targets.length, "image");
  $("#accept").hidden = place.view === "check" || !state?.ready;
  $("#accept").disabled = !targets.every(hasGuess);
}

document.addEventListener("keydown", (event) => {
  const { key } = event;
  const target = /** @type {Element} */ (event.target);
  if (key === "Escape" && target.id === "name") return grid.focus();
  if ($("dialog[open]") || target.matches("input") || event.altKey || !state) return;
  if (target.matches("button, summary") && ["Enter", " "].includes(key)) return;
  const chosen = state.classes[Number(key) - 1];
  const isCommand = event.ctrlKey || event.metaKey;
  const keys = isCommand ? { z: undo, a: () => grid.selectAll() } : { Enter: accept, Delete: skip, "+": zoom };
  const action = chosen && !isCommand ? () => labelAs(chosen.name) : keys[key];
  if (action && !event.repeat) action();
  if (action || (!isCommand && grid.images.length && grid.press(key, event.shiftKey))) event.preventDefault();
  else if (!isCommand && key.length === 1) $("#name").focus(); // No letter is a shortcut, so a name can just be typed.
});

$("#naming").onsubmit = (event) => {
  event.preventDefault();
  const name = $("#name").value.trim();
  if (!name) return $("#name").focus();
  labelAs(name);
  $("#name").value = "";
  grid.focus();
};
$("#download").onclick = async () => {
  const href = URL.createObjectURL(await (await request("/labels.csv")).blob());
  make("a", { href, download: "labels.csv" }).click();
};
for (const panel of all("[data-command]")) {
  $("button", panel).onclick = () => {
    getSelection().selectAllChildren($("code", panel));
    navigator.clipboard?.writeText($("code", panel).textContent).then(() => toast("Copied."));
  };
}
all("nav button").forEach((button) => (button.onclick = () => go(button.dataset.view)));
all("#switch button").forEach((button) => (button.onclick = () => go(button.dataset.view, place.name)));
all("#pager button").forEach((button, n) => (button.onclick = () => go(place.view, place.name, place.page + 2 * n - 1)));
$("#class-add").onclick = () => editClass(null, false, change);
$("#region-open").onclick = () =>
  drawRegion(state.first, state.region, (edges) => {
    undoable.length = 0;
    return change("region", { edges }, "The heap is being read again with this region.");
  });
Object.entries({ accept, skip, undo, zoom }).forEach(([id, action]) => ($(`#${id}`).onclick = action));

remember();
for (;;) {
  if (!document.hidden || !state) await inTurn(() => refresh(false));
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
