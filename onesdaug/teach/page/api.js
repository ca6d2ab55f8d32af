// Requests to the server, with the token where it asks for one.

const token = () => sessionStorage.getItem("token");

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export async function request(path, body) {
  const headers = token() ? { Authorization: `Bearer ${token()}` } : {};
  const options = body && { method: "POST", body: JSON.stringify(body) };
  if (body) headers["Content-Type"] = "application/json";
  let reply;
  try {
    reply = await fetch(path, { ...options, headers });
  } catch {
    throw new Refusal("onesdaug is not answering. Run the teach command again, and this page will go on.", 0);
  }
  if (reply.ok) return reply;
  const { detail } = await reply.json().catch(() => ({}));
  throw new Refusal(detail ?? "Something went wrong. The terminal has the cause.", reply.status);
}

export const call = async (path, body) => (await request(path, body)).json();

// An <img> cannot send a token, so with one the picture is fetched first. Either way, a failure is
// the image's error event.
export async function showPicture(image, id, query) {
  const path = `/thumbnails/${id}?${new URLSearchParams(query)}`;
  image.dataset.path = path;
  image.removeAttribute("src");
  if (!token()) {
    image.src = path;
    return;
  }
  const data = await request(path).then((reply) => reply.blob()).catch(() => new Blob());
  if (image.dataset.path !== path) return; // Another picture has been asked for since.
  image.loading = "eager";
  image.src = URL.createObjectURL(data);
  image.addEventListener("load", () => URL.revokeObjectURL(image.src), { once: true });
}
