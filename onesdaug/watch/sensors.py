"""The retained messages of one enrolment: its regions' states, and Home Assistant's discovery."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict

from onesdaug import __version__
from onesdaug.files import key_of
from onesdaug.text import plain_name
from onesdaug.watch.events import Event

Messages = dict[str, str | bytes]
"""Payloads by topic, in the order in which to send them. An empty one clears its topic."""
_RESERVED = ("unavailable", "None")
"""The states that Home Assistant would show as an outage and as unknown."""


class Sensors:
    """Each method takes one change, and returns the messages that tell of it."""

    def __init__(self, prefix: str, name: str, *, pictures: bool) -> None:
        self._name, self._root = name, f"{prefix}/{plain_name(name)}"
        self._device = f"{plain_name(prefix)}_{plain_name(name)}"
        self._regions: Sequence[str | None] = ()
        self._gone: set[str | None] = set()
        self.has_pictures = pictures
        self.retained: Messages = {}
        """All that a broker should hold, but for the discovery."""

    def set_regions(self, regions: Sequence[str | None]) -> Messages:
        """Take the regions' names, or None for an enrolment that has none."""
        before, self._regions = self._regions, regions
        self._gone = {None, *self._gone, *before} - {*regions}
        messages: Messages = {}
        for region in {*before} - {*regions}:
            messages |= self._cleared(region)
        # What an earlier run left must not pass for the present state.
        new = [region for region in regions if region not in before]
        messages |= {self._topic(region, "availability"): "offline" for region in new}
        if not self.has_pictures:  # A picture that an earlier run published goes too.
            messages |= {self._topic(region, "picture"): "" for region in new}
        return self._kept(messages)

    def without_stranger(self, name: str) -> Messages:
        """Take a region that the broker knows, and remove it if it is left from an earlier run."""
        if any(plain_name(region or "") == name for region in self._regions):
            return {}
        return self._cleared(name) | dict.fromkeys(self._entities(name, pictures=True), "")

    def set_state(self, event: Event) -> Messages:
        """Take an event."""
        parts = {"availability": "offline"}
        if event.available:
            state = f"{event.label} (class)" if event.label in _RESERVED else event.label
            parts = {"state": state, "event": json.dumps(asdict(event)), "availability": "online"}
        messages: Messages = {self._topic(event.region, n): one for n, one in parts.items()}
        return self._kept(messages | {self._topic(None, "availability"): parts["availability"]})

    def set_confidence(self, event: Event) -> Messages:
        """Take a region's last event, with another confidence."""
        return self._kept({self._topic(event.region, "event"): json.dumps(asdict(event))})

    def set_picture(self, event: Event, jpeg: bytes) -> Messages:
        """Take the picture of a region's last event."""
        return self._kept({self._topic(event.region, "picture"): jpeg})

    def discovery(self) -> Messages:
        """Return the entities of one device, and the removal of those that it no longer has."""
        every = (self._entities(region, pictures=True) for region in {*self._gone, *self._regions})
        messages: Messages = {topic: "" for entities in every for topic in entities}
        for region in self._regions:
            entities = self._entities(region, pictures=self.has_pictures)
            messages |= {topic: json.dumps(config) for topic, config in entities.items()}
        return messages

    def _cleared(self, region: str | None) -> Messages:
        parts = ("state", "event", "picture", *["availability"] * bool(region))
        return {self._topic(region, part): "" for part in parts}

    def _entities(self, region: str | None, *, pictures: bool) -> dict[str, dict[str, object]]:
        """Return the configuration of a region's state, confidence and picture, by topic."""
        event, needed = self._topic(region, "event"), dict.fromkeys([None, region])
        own: dict[str, dict[str, object]] = {
            "": {"state_topic": self._topic(region, "state"), "json_attributes_topic": event},
            "confidence": {
                "state_topic": event,
                "value_template": "{{ (100 * value_json.confidence) | round(0) }}",
                "unit_of_measurement": "%",
                "state_class": "measurement",
            },
        }
        if pictures:
            own["picture"] = {"image_topic": self._topic(region, "picture")}
        entities = {}
        for kind, config in own.items():
            # No name has a dot, so no two entities have one id.
            parts = [self._device, plain_name(region or ""), kind]
            identifier = ".".join(parts).rstrip(".")
            place = f"{self._device}/{key_of(identifier)}" if region or kind else self._device
            platform = "image" if kind == "picture" else "sensor"
            entities[f"homeassistant/{platform}/{place}/config"] = config | {
                "name": f"{region or ''} {kind}".strip() or None,  # None is the device's name.
                "unique_id": identifier,
                "availability": [{"topic": self._topic(one, "availability")} for one in needed],
                "availability_mode": "all",
                "device": {"identifiers": [self._device], "name": self._name},
                "origin": {"name": "onesdaug", "sw_version": __version__},
            }
        return entities

    def _topic(self, region: str | None, part: str) -> str:
        return "/".join([self._root, *[plain_name(region or "")] * bool(region), part])

    def _kept(self, messages: Messages) -> Messages:
        self.retained = {t: one for t, one in self.retained.items() if t not in messages} | messages
        return messages
