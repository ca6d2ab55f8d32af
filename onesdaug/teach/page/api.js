// Requests to the server, with the token where it asks for one.

const token = () => sessionStorage.getItem("token");
const randomId = () => crypto.getRandomValues(new Uint32Array(2)).join("-");
const tab = sessionStorage.getItem("tab") ?? randomId();
sessionStorage.setItem("tab", tab);

export class Refusal extends Error {
  // With no answer at all, the status is 0. `consent` is what to add once the user has agreed.
  constructor(message, status, consent) {
    super(message);
    this.status = status;
    this.consent = consent;
  }
}

const silence = () => new Refusal("onesdaug is not answering. Run its command again, and this page will go on.", 0);

export async function request(path, body) {
  const headers = token() ? { Authorization: `Bearer ${token()}` } : {};
  const options = body && { method: "POST", body: JSON.stringify(body) };
  if (body) headers["Content-Type"] = "application/json";
  const reply = await fetch(path, { ...options, headers }).catch(() => Promise.reject(silence()));
  if (reply.ok) return reply;
  const { detail, consent } = await reply.json().catch(() => ({}));
  throw new Refusal(detail ?? "Something went wrong. The terminal has the cause.", reply.status, consent);
}

export const call = async (path, body) => (await request(path, body)).json().catch(() => Promise.reject(silence()));

// Send an action, which is on disk when the reply comes. Until then, its id is kept for `settle`.
export async function send(action) {
  const id = randomId();
  sessionStorage.setItem("unsettled", id);
  try {
    const reply = await call("change", { ...action, id, tab });
    sessionStorage.removeItem("unsettled");
    return reply;
  } catch (error) {
    if (error.status) sessionStorage.removeItem("unsettled");
    throw error;
  }
}

// If an action got no reply, find out what became of it, and return that in words.
export async function settle() {
  const id = sessionStorage.getItem("unsettled");
  if (!id) return null;
  const { words } = await call("change", { kind: "settle", id, tab });
  sessionStorage.removeItem("unsettled");
  return words;
}

// Return the address of a card's picture, or of a frame's.
export function pictureOf({ id = "", shot = "", edges = null }, query = {}) {
  const options = new URLSearchParams([...Object.entries(query), ...(edges ?? []).map((edge) => ["edge", edge])]);
  return `${shot ? `shots/${shot}` : `thumbnails/${id}`}?${options}`;
}

// Show a picture, and return whether it is now on the screen. An <img> cannot send a token, so the
// picture is fetched first. The earlier one stays until then.
export async function showPicture(image, path) {
  image.dataset.path = path;
  const data = await request(path).then((reply) => reply.blob());
  if (image.dataset.path !== path) return false; // Another picture has been asked for since.
  const before = image.src;
  image.src = URL.createObjectURL(data);
  URL.revokeObjectURL(before);
  return image.decode().then(
    () => true,
    () => false,
  );
}
