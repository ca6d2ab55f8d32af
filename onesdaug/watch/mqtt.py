"""Publishing an enrolment's state to an MQTT broker, as a sensor that Home Assistant discovers."""

from __future__ import annotations

import json
import logging
import re
import threading
from dataclasses import asdict, dataclass, field
from typing import Any
from urllib.parse import unquote, urlsplit

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from onesdaug import __version__
from onesdaug.errors import InputError
from onesdaug.files import key_of
from onesdaug.inputs.addresses import filled_in, shown
from onesdaug.watch.watcher import Event

log = logging.getLogger(__name__)
_PORTS = {"mqtt": 1883, "mqtts": 8883}
_KEEPALIVE_SECONDS, _SECONDS_TO_ANSWER, _LONGEST_DELAY = 10, 10, 30


@dataclass(frozen=True)
class Broker:
    """The parts of an MQTT URL."""

    name: str
    """The URL as it may be shown."""
    host: str
    port: int
    tls: bool
    prefix: str
    user: str | None
    password: str | None = field(repr=False)

    @classmethod
    def at(cls, url: str) -> Broker:
        """Parse `mqtt[s]://[USER[:PASSWORD]@]HOST[:PORT][/PREFIX]`."""
        refusal = InputError(
            "--mqtt takes mqtt://USER:PASSWORD@HOST:PORT/PREFIX, or mqtts:// for TLS. Only the "
            "host is needed. Give a password with odd characters as ${VARIABLE}."
        )
        url = filled_in(url)
        try:
            parts = urlsplit(url)
            port, prefix = parts.port or _PORTS[parts.scheme], parts.path.strip("/") or "onesdaug"
        except (ValueError, KeyError):
            raise refusal from None
        plain = re.fullmatch(r"[\w./-]+", prefix) and not (parts.query or parts.fragment)
        if not (parts.scheme in _PORTS and parts.hostname and plain):
            raise refusal
        user, password = (one and unquote(one) for one in (parts.username, parts.password))
        return cls(
            shown(url), parts.hostname, port, parts.scheme == "mqtts", prefix, user, password
        )


def _topic_part(name: str) -> str:
    """Return a name in the letters that Home Assistant takes. Different names stay different."""
    plain = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    return name if plain == name else f"{plain}-{key_of(name)[:6]}"


class Sensor:
    """One enrolment's connection. Each has its own, since a connection has only one last will.

    Nothing is queued or sent again. Each connection starts with the state as it is then.
    """

    def __init__(self, broker: Broker, name: str) -> None:
        self._broker, self._name = broker, name
        self._topic = f"{broker.prefix}/{_topic_part(name)}"
        self._event: Event | None = None
        self._lock, self._answered = threading.Lock(), threading.Event()
        self._refusal, self._is_up = "it did not answer", False
        # With a fixed id, a new connection ends a dead one before that can send its will.
        client = self._client = Client(
            CallbackAPIVersion.VERSION2, f"onesdaug{key_of(self._topic)[:15]}"
        )
        client.on_connect, client.on_disconnect = self._connected, self._lost
        client.will_set(f"{self._topic}/availability", "offline", qos=1, retain=True)
        client.reconnect_delay_set(1, _LONGEST_DELAY)
        client.username_pw_set(broker.user, broker.password)
        if broker.tls:
            client.tls_set()
        try:
            client.connect(broker.host, broker.port, _KEEPALIVE_SECONDS)
        except (OSError, ValueError) as error:
            self._refusal = str(error)
        else:
            client.loop_start()
            self._answered.wait(_SECONDS_TO_ANSWER)
        if not self._is_up:
            self.close()
            raise InputError(
                f"Cannot connect to the broker {broker.name}: {self._refusal}. Check its address, "
                "the user and the password, and that it is running."
            )

    def publish(self, event: Event) -> None:
        """Make an event the sensor's state."""
        with self._lock:
            self._event = event
            if self._is_up:
                self._send_state()

    def close(self) -> None:
        """Say that the sensor is unavailable, and disconnect."""
        with self._lock:
            if self._is_up:
                self._send("availability", "offline")
            self._is_up = False
        self._client.disconnect()
        self._client.loop_stop()

    def _connected(self, client: Client, data: Any, flags: Any, reason: Any, more: Any) -> None:
        with self._lock:
            if reason.is_failure:
                self._refusal = str(reason)
            else:
                if self._answered.is_set():
                    log.info(f"The broker {self._broker.name} is back.")
                self._is_up = True
                self._announce()
                self._send_state()
        self._answered.set()

    def _lost(self, *details: Any) -> None:
        if self._is_up:
            log.warning(f"The broker {self._broker.name} is unavailable, and will be tried again.")
        self._is_up = False
        self._answered.set()

    def _announce(self) -> None:
        identifier = f"{_topic_part(self._broker.prefix)}_{_topic_part(self._name)}"
        config = {
            "name": None,  # The sensor takes its device's name.
            "unique_id": identifier,
            "state_topic": f"{self._topic}/state",
            "json_attributes_topic": f"{self._topic}/event",
            "availability_topic": f"{self._topic}/availability",
            "device": {"identifiers": [identifier], "name": self._name},
            "origin": {"name": "onesdaug", "sw_version": __version__},
        }
        topic = f"homeassistant/sensor/{identifier}/config"
        self._client.publish(topic, json.dumps(config), retain=True)

    def _send_state(self) -> None:
        event = self._event
        if event and event.available:
            self._send("state", event.label)
            self._send("event", json.dumps(asdict(event)))
        self._send("availability", "online" if event and event.available else "offline")

    def _send(self, part: str, payload: str) -> None:
        self._client.publish(f"{self._topic}/{part}", payload, retain=True)
