// The teaching page: where the user is, and what each key and button does.

import { call, pictureOf, Refusal, request, send, settle } from "./api.js";
import { Chooser } from "./chooser.js";
import { agree, askForToken, editClass } from "./dialogs.js";
import { $, all, counted, fill, isMac, make, say, sleep, toast } from "./dom.js";
import { Grid } from "./grid.js";
import { showPanels } from "./panels.js";
import { drawRegions } from "./regions.js";
import { Stage } from "./stage.js";
import { Timeline } from "./timeline.js";

const POLL_MS = 1000;
const LIVE_MS = 200;
const STEADY_MS = 300; // A picture or a guess that has been there for less has not been seen.
const AIMING_MS = 2000; // New events wait for so long after the pointer has moved among them.
const LISTS = { label: "ask", review: "unsure", check: "check", answer: "answer", examples: "examples", doubts: "doubts", skipped: "skipped" };
const NOTHING = { pages: 1, images: [] };
const grid = new Grid($("#grid"), { onMove: showBar, onWrong: correct });
const stage = new Stage($("#live"), { onMove: showBar });
const timeline = new Timeline($("#timeline"), stage, () => inTurn(() => refresh(true)));
const chooser = new Chooser({ onChoose: labelAs, onStart: bindTyping, onEnd: () => surface().focus() });
let place = { view: "", key: "", page: 0 };
let listing = NOTHING;
let state;
let hasFailed = false; // Whether the last request failed, so that pictures may be missing too.
let typedFor = ""; // The pictures that were outlined when the user began to type.
let isPaused = false;
let pointedAt = -AIMING_MS;
let queue = Promise.resolve();

const isQuestion = () => ["label", "check"].includes(place.view);
const surface = () => (["camera", "timeline"].includes(place.view) ? stage : grid);
const targetIds = () => `${surface().targets.map(({ id }) => id)}`;
const hasGuess = ({ guess, label }) => guess && guess !== "unknown" && !label;
const edit = (one) => editClass(one, state.reads_names, change);

// Run tasks one after another, so that quick keys reach the server in the order they were pressed.
function inTurn(task) {
  const result = queue.then(task);
  queue = result.catch(() => {});
  return result;
}

// Return the place that the address names, or the first step if there is no such place.
function placeOfAddress() {
  const [view, key = "", page] = location.hash.slice(1).split("/");
  const offered = [...Object.keys(LISTS), "finish", ...(state.camera ? ["camera", "events"] : []), ...(state.videos.length ? ["timeline"] : [])];
  const isKnown = !["answer", "examples"].includes(view) || key === "unknown" || state.classes.some((one) => one.key === key);
  if (offered.includes(view) && isKnown) return { view, key, page: Math.max(0, Math.floor(Number(page)) || 0) };
  return { view: state.camera ? "camera" : "label", key: "", page: 0 };
}

// A set of questions stays until it is answered. Only its guesses change, and an undo adds to it.
async function list(undone) {
  const view = LISTS[place.view];
  if (!view) return place.view === "events" ? call("events") : NOTHING;
  const kept = isQuestion() ? [...new Set([...undone, ...listing.images.map(({ id }) => id)])].slice(0, 120) : [];
  if (kept.length) {
    const found = await call(`images?${new URLSearchParams([["view", view], ...kept.map((id) => ["id", id])])}`);
    const images = found.images.filter(({ id, label, skipped }) => (!label && !skipped) || undone.includes(id));
    if (images.length) return { pages: 1, images };
  }
  return call(`images?${new URLSearchParams({ view, key: place.key, page: String(place.page) })}`);
}

function arrive() {
  listing = NOTHING;
  isPaused = false;
  [grid, stage].forEach((one) => one.reset());
  chooser.clear();
  $("#why").hidden = $("#lacks").hidden = true;
  $("#timeline").hidden = place.view !== "timeline";
  document.body.dataset.view = place.view;
  $("main").scrollTop = 0;
}

async function refresh(isForced, undone = []) {
  try {
    const outcome = await settle();
    if (outcome) toast(outcome);
    const [before, after] = [state, await call(`state?sorts=${place.view === "label"}`)];
    const differs = (part) => JSON.stringify(before && part(before)) !== JSON.stringify(part(after));
    state = after;
    const isElsewhere = JSON.stringify(placeOfAddress()) !== JSON.stringify(place);
    place = placeOfAddress();
    if (isElsewhere || differs(({ regions }) => regions)) arrive();
    // While the heap is still being read, pictures must not move under the user's hand.
    const mayGrow = !listing.images.length || after.reading.finished;
    const hasGrown = mayGrow && differs(({ images, reading }) => [images, reading.finished]);
    const isAiming = performance.now() - pointedAt < AIMING_MS;
    const hasEvents = place.view === "events" && !isAiming && state.camera.events !== listing.events;
    if (isForced || isElsewhere || hasFailed || hasGrown || hasEvents || differs(({ version }) => version)) {
      listing = { ...(await list(undone)), events: state.camera?.events };
      if (place.view === "timeline") await timeline.refresh(state);
    }
    if (hasFailed) grid.forgetPictures();
    hasFailed = false;
    showPanels(state, { ...place, page: Math.min(place.page, listing.pages - 1) }, listing, edit);
    $("#grid").classList.toggle("few", isQuestion());
    const names = new Map(state.classes.map(({ key, name }) => [key, name]));
    grid.show(listing.images, { names, hidesGuesses: place.view === "check", goTo: undone[0] });
    if (isElsewhere && !$("dialog[open]")) surface().focus();
  } catch (error) {
    hasFailed = true;
    if (error.status === 401) askForToken();
    else say($("#trouble"), error.message);
  }
}

// Send an action, asking first if the server wants that, and say what the server did.
function change(action) {
  return inTurn(async () => {
    document.body.classList.add("busy");
    let undone = [];
    try {
      if (hasFailed) await refresh(false);
      if (hasFailed) throw new Refusal("onesdaug is not answering.", -1);
      const reply = await send(action).catch(async (error) => {
        if (!error.consent) throw error;
        if (await agree(error.message)) return send({ ...action, ...error.consent });
        throw new Refusal("You declined.", -1);
      });
      toast(reply.words);
      undone = action.kind === "undo" ? reply.ids : [];
    } finally {
      await refresh(true, undone);
      document.body.classList.remove("busy");
    }
  });
}

// An action that got no reply may have been saved. `settle` says which, as soon as it can.
function report({ status, message }) {
  if (status) toast(`Nothing was saved. ${message}`, true);
  else if (hasFailed) toast("There was no answer. The page will say whether that was saved.", true);
}

// Act on the pictures that are outlined now, and return whether there were any to act on.
function decide(action, { targets = surface().targets, needsSight = true } = {}) {
  const on = surface();
  if (!targets.length) return false;
  if (needsSight && performance.now() - on.changedAt < STEADY_MS) {
    toast("Nothing was saved, since the picture or its guess had only just appeared.", true);
    return false;
  }
  const given = targets.map(({ id, shot, edges, guess, example }) => {
    if (action.kind === "unlabel") return { id: example ?? id };
    return { ...(shot ? { shot, edges } : { id }), guess: guess ?? "" };
  });
  on.leave(targets);
  isPaused = false;
  change({ ...action, targets: given, is_check: place.view === "check" }).then(
    () => on.release(targets, { returns: false }),
    (error) => {
      on.release(targets, { returns: error.status !== 0 });
      report(error);
    },
  );
  return true;
}

function bindTyping() {
  typedFor = targetIds();
}

function labelAs(choice, isTyped) {
  if (isTyped && typedFor !== targetIds()) {
    toast("Nothing was saved, since another picture has been outlined. Look at it, and press Enter again.", true);
    bindTyping();
    return false;
  }
  return decide({ kind: "label", ...choice }, { needsSight: !isTyped });
}

// With two classes, the other one is right. With more, the picture waits for the user's choice.
function correct() {
  if (surface() === stage && performance.now() - stage.guessedAt < 2 * STEADY_MS) {
    return toast("Nothing was saved, since the answer had only just changed.", true);
  }
  const others = state.classes.filter(({ key }) => key !== surface().targets[0]?.guess);
  if (state.classes.length === 2 && others.length === 1) return decide({ kind: "label", key: others[0].key });
  isPaused = true;
  toast("Choose the right class below.");
}

const accept = () => $("#accept").hidden || decide({ kind: "label" }, { targets: surface().targets.filter(hasGuess) });
const drop = () => $("#skip").hidden || decide({ kind: surface().targets.every(({ label }) => label) ? "unlabel" : "skip" });
const travel = (kind) => state && change({ kind }).catch(report);

function showBar(isByUser) {
  const { targets } = surface();
  const [isGrid, areLabelled] = [surface() === grid, targets.length > 0 && targets.every(({ label }) => label)];
  if (isByUser) bindTyping();
  if (place.view === "timeline") timeline.draw();
  $("#bar").hidden = !state || (isGrid ? !listing.images.length : !stage.shot);
  all("#chips button, #bar > button").forEach((button) => (button.disabled = !targets.length));
  $("#chosen").textContent = isGrid ? counted(targets.length, "picture") : targets.length ? counted(targets.length, "region") : "Click a region";
  $("#accept").hidden = !isGrid || ["check", "events"].includes(place.view) || !state?.can_sort;
  $("#accept").disabled = !targets.some(hasGuess);
  $("#skip").hidden = !isGrid || (place.view === "events" && !areLabelled);
  $("#skip span").textContent = areLabelled ? "Remove label" : "Skip";
  $("#zoom").hidden = !isGrid;
  $("#zoom span").textContent = grid.isEnlarged ? "Show all" : "Enlarge";
  $("#keys").hidden = !isGrid;
  if (state) chooser.show(state.classes, targets[0], place.view !== "check");
}

async function openRegions() {
  const live = state.camera && (await call("live"));
  if (live && !live.shot) return toast("The camera has no picture to draw on yet.", true);
  const { images } = state.camera || state.videos.length ? NOTHING : await call("images?view=all");
  if (state.videos.length) await timeline.load(state);
  const pictureAt = (share) => {
    const photo = images[Math.round(share * (images.length - 1))];
    return photo ? pictureOf(photo, { large: true, whole: true }) : pictureOf({ shot: live ? live.shot : timeline.shotAt(share) }, { large: true });
  };
  drawRegions(state, pictureAt, { hasMoved: live?.has_moved, save: (drawn) => change({ kind: "regions", ...drawn }) });
}

// The picture stands still while a name is typed for it, or a correction chosen.
async function showLive() {
  const live = await call("live");
  if (place.view !== "camera") return;
  fill($("#lacks"), live.notices, () => live.notices.map((text) => make("li", {}, text)));
  $("#lacks").hidden = !live.notices.length;
  const keyOf = (name) => state.classes.find((one) => one.name === name)?.key ?? name;
  const regions = live.regions.map((one) => ({ ...one, guess: keyOf(one.answer), likeliest: one.likeliest.map(keyOf) }));
  await stage.show(live.shot, regions, state.classes);
  $("#live img").dataset.taken = live.taken ?? "";
  if (place.view !== "camera") stage.reset();
}

// No key that can start a name is a shortcut, so a name can always just be typed.
document.addEventListener("keydown", (event) => {
  const { key, shiftKey } = event;
  const target = /** @type {Element} */ (event.target);
  const isCommand = (event.ctrlKey || event.metaKey) && !event.altKey;
  if (key === "Escape") isPaused = false;
  if ($("dialog[open]") || !state || target.matches("select, input:not([type=range], #name)")) return;
  if (target.id === "name" && (chooser.isTyping || !isCommand)) return;
  if (target.matches("button, a, summary") && ["Enter", " "].includes(key)) return;
  const commands = { z: () => travel(shiftKey ? "redo" : "undo"), y: () => travel("redo"), a: () => surface().selectAll() };
  const keys = { Enter: shiftKey ? () => surface() === grid && grid.toggleSize() : accept, Delete: drop, Backspace: drop };
  // While a name is half typed, each key belongs to it, wherever the last click was.
  const action = isCommand ? commands[key.toLowerCase()] : !chooser.isTyping && keys[key];
  if (action && !event.repeat) action();
  const moves = () => (place.view === "timeline" && timeline.press(key, shiftKey)) || surface().press(key, shiftKey);
  if (action || (!isCommand && !event.altKey && !chooser.isTyping && moves())) event.preventDefault();
  else if (!isCommand && (key.length === 1 || ["Dead", "Process"].includes(key) || chooser.isTyping)) $("#name").focus();
});

// After every click, the keys go to the pictures again, or to the name that is being typed.
function refocus() {
  if ($("dialog[open]") || $("input:not([type=range]):focus, select:focus")) return;
  if (chooser.isTyping) return $("#name").focus();
  $("button:focus, a:focus, summary:focus, input:focus")?.blur();
  const top = $("main").scrollTop;
  surface().focus();
  $("main").scrollTop = top;
}

document.addEventListener("click", refocus);
$("#grid").onpointermove = () => (pointedAt = performance.now());
all("dialog").forEach((dialog) => dialog.addEventListener("close", refocus));
addEventListener("hashchange", () => inTurn(() => refresh(false)));
$("#download").onclick = async () => {
  const href = URL.createObjectURL(await (await request("labels.csv")).blob());
  make("a", { href, download: "labels.csv" }).click();
};
for (const panel of all("[data-command]")) {
  $("button", panel).onclick = () => {
    getSelection().selectAllChildren($("code", panel));
    navigator.clipboard?.writeText($("code", panel).textContent).then(() => toast("Copied."));
  };
}
all("#pager button").forEach((button, n) => {
  button.onclick = () => (location.hash = `${place.view}/${place.key}/${Math.min(place.page, listing.pages - 1) + 2 * n - 1}`);
});
for (const key of isMac ? all("kbd[data-mac]") : []) key.textContent = key.dataset.mac;
$("#search").oninput = () => showPanels(state, place, listing, edit);
$("#class-add").onclick = () => editClass(null, false, change);
$("#region-open").onclick = () => openRegions().catch(({ message }) => toast(message, true));
const buttons = { accept, skip: drop, wrong: correct, zoom: () => grid.toggleSize(), undo: () => travel("undo"), redo: () => travel("redo") };
Object.entries(buttons).forEach(([id, action]) => ($(`#${id}`).onclick = (event) => (event.detail < 2 || id.endsWith("do")) && action()));

async function repeat(ms, task) {
  for (;;) await Promise.all([(!document.hidden || !state) && task(), sleep(ms)]);
}

repeat(POLL_MS, () => inTurn(() => refresh(false)));
repeat(LIVE_MS, () => {
  const isStill = isPaused || chooser.isTyping;
  $("#live").classList.toggle("paused", isStill);
  return place.view === "camera" && !isStill && !$("dialog[open]") && showLive().catch(() => stage.show("", stage.regions, state.classes));
});
