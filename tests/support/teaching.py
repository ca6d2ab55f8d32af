"""Talking to the teaching routes as the page does."""

from itertools import count

_NUMBERS = count()


def send(client, kind, **fields):
    """One action. An id among the targets stands for that picture."""
    targets = [{"id": one} if isinstance(one, str) else one for one in fields.pop("targets", ())]
    action = {"id": f"r{next(_NUMBERS)}", "tab": "a", "kind": kind, "targets": targets} | fields
    return client.post("/change", json=action)


def act(client, kind, **fields):
    reply = send(client, kind, **fields)
    assert reply.status_code == 200, reply.text
    return reply.json()["words"]


def keys(client):
    return {one["name"]: one["key"] for one in client.get("/state").json()["classes"]}


def cards(client, view, **query):
    return client.get("/images", params={"view": view, **query}).json()["images"]
