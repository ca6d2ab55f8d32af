"""The connections to an MQTT broker. `sensors` has what is sent on them."""

from __future__ import annotations

import logging
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any
from urllib.parse import unquote, urlsplit

from paho.mqtt.client import Client, MQTTMessage, MQTTv5, MQTTv311
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion
from paho.mqtt.reasoncodes import ReasonCode
from typing_extensions import override

from onesdaug.errors import InputError
from onesdaug.files import key_of
from onesdaug.inputs.images.region import Region, cut_to
from onesdaug.inputs.images.resizing import to_jpeg
from onesdaug.inputs.video.addresses import filled_in, shown
from onesdaug.text import plain_name
from onesdaug.watch.events import Event, Listener
from onesdaug.watch.follower import Scene
from onesdaug.watch.sensors import Messages, Sensors
from onesdaug.watch.watcher import Watcher

log = logging.getLogger(__name__)
_PORTS = {"mqtt": 1883, "mqtts": 8883}
_KEEPALIVE_SECONDS, _SECONDS_TO_ANSWER, _LONGEST_DELAY = 10, 10, 30
_SECONDS_TO_ACKNOWLEDGE, _ROLL_CALL_SECONDS = 3.0, 1.0
_PICTURE_SIDE = 640
_CLOSED = "it closed the connection"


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

    def topic(self, name: str) -> str:
        """Return the start of an enrolment's topics."""
        return f"{self.prefix}/{plain_name(name)}"

    def unreachable(self, reason: str) -> InputError:
        """Return the error for a first connection that failed."""
        return InputError(
            f"Cannot connect to the broker {self.name}: {reason}. Check its address, the user and "
            "the password, and that it is running."
        )


@contextmanager
def publishing(broker: Broker, watcher: Watcher, *, pictures: bool = False) -> Iterator[None]:
    """Publish a watcher's states for the length of a block, and perhaps each event's picture.

    If an older watcher turns out to have one of the names, as it may after an outage, this one is
    stopped, and the block ends in an `InputError`.
    """
    names = [one.name for one in watcher.enrolments]
    with ExitStack() as stack:
        roll_call = stack.enter_context(closing(_RollCall(broker, names, watcher.feed.stop)))
        roll_call.refuse_namesake()
        for enrolment in watcher.enrolments:
            publisher = _Publisher(broker, enrolment.name, roll_call.protocol, pictures)
            stack.callback(publisher.close)
            publisher.on_regions([region.name for region in enrolment.regions])
            enrolment.listeners.append(publisher)
        yield
        roll_call.refuse_namesake()


def _connect(
    client: Client, broker: Broker, on_up: Callable[[], None], on_down: Callable[[], None]
) -> str | None:
    """Connect, now and after each outage. Return the reason if the first attempt fails."""
    answers: SimpleQueue[str | None] = SimpleQueue()
    is_first = True

    def connected(client: Client, data: Any, flags: Any, reason: ReasonCode, more: Any) -> None:
        if not reason.is_failure:
            on_up()
        if is_first:
            answers.put(str(reason) if reason.is_failure else None)

    def lost(*details: Any) -> None:
        on_down()
        if is_first:
            answers.put(_CLOSED)

    client.on_connect, client.on_disconnect = connected, lost
    client.reconnect_delay_set(1, _LONGEST_DELAY)
    client.username_pw_set(broker.user, broker.password)
    if broker.tls:
        client.tls_set()
    try:
        client.connect(broker.host, broker.port, _KEEPALIVE_SECONDS)
        client.loop_start()
        failure = answers.get(timeout=_SECONDS_TO_ANSWER)
    except (OSError, ValueError, Empty) as error:
        failure = str(error) or "it did not answer"
    is_first = False
    if failure:
        _disconnect(client)
    return failure


def _disconnect(client: Client) -> None:
    client.disconnect()
    client.loop_stop()


class _RollCall:
    """Asks whether another watcher has one of our names, and answers others who ask.

    It has a connection of its own, because a sensor's would end that of its namesake.
    """

    def __init__(self, broker: Broker, names: Sequence[str], stop: Callable[[], None]) -> None:
        self._broker, self._stop = broker, stop
        self._taken: str | None = None
        self._names = {f"{broker.topic(name)}/roll-call": name for name in names}
        self._id, self._started = f"onesdaug{secrets.token_hex(7)}", time.monotonic()
        self._echoes = set[str]()
        # Only in MQTT 5 does a broker say that it denies a topic, but not every broker has it.
        for protocol in (MQTTv5, MQTTv311):
            self.protocol = protocol
            self._client = Client(CallbackAPIVersion.VERSION2, self._id, protocol=protocol)
            self._client.on_message = lambda client, data, message: self._hear(message)
            failure = _connect(self._client, broker, self._ask, lambda: None)
            if failure not in (_CLOSED, "Unsupported protocol version"):
                break
        if failure:
            raise broker.unreachable(failure)
        time.sleep(_ROLL_CALL_SECONDS)
        if unheard := self._names.keys() - self._echoes:
            log.warning(
                f"The broker {broker.name} did not pass on {min(unheard)}, so a second watcher of "
                f"that name would go unnoticed. Let this user read and write {broker.prefix}/#."
            )

    def refuse_namesake(self) -> None:
        """Raise `InputError` if an older watcher has answered."""
        if self._taken:
            raise InputError(
                f"Another watcher already publishes {self._taken!r} on the broker "
                f"{self._broker.name}. Stop it, rename this enrolment's file, or give this camera "
                "a prefix of its own, as in --mqtt mqtt://HOST/garage."
            )

    def close(self) -> None:
        _disconnect(self._client)

    def _ask(self) -> None:
        for topic in self._names:
            self._client.subscribe(topic)
            self._client.publish(topic, f"{self._id} asks {time.monotonic() - self._started:.3f}")

    def _hear(self, message: MQTTMessage) -> None:
        topic, text = message.topic, message.payload.decode(errors="replace")
        asked = re.fullmatch(r"(\w+) asks (\d+\.\d+)", text)
        if asked and asked[1] == self._id:
            self._echoes.add(topic)
        elif asked and float(asked[2]) < time.monotonic() - self._started:  # The older one stays.
            self._client.publish(topic, f"{asked[1]} is second")
        elif asked:
            self._ask()
        elif text == f"{self._id} is second":
            self._taken = self._names[topic]
            self._stop()


class _Publisher(Listener):
    """The connection that an enrolment's regions share. It has one last will for them all.

    Nothing is queued during an outage. Each connection starts with the states as they are then.
    A topic that the broker denies raises `InputError`.
    """

    def __init__(
        self, broker: Broker, name: str, protocol: MQTTProtocolVersion, pictures: bool
    ) -> None:
        self._broker, self._topic = broker, broker.topic(name)
        self._sensors = Sensors(broker.prefix, name, pictures=pictures)
        self._lock, self._is_up, self._was_up = threading.Lock(), False, False
        self._checked = set[str]()
        """The topics that the broker has been asked to acknowledge on this connection."""
        self._denials: dict[int, str] = {}
        """The broker's reason for each message that it denied, by the message's number."""
        # With a fixed id, a new connection ends a dead one before that can send its will.
        client = self._client = Client(
            CallbackAPIVersion.VERSION2, f"onesdaug{key_of(self._topic)[:15]}", protocol=protocol
        )
        client.will_set(f"{self._topic}/availability", "offline", qos=1, retain=True)
        client.on_publish, client.on_message = self._acknowledged, self._heard_of_region
        if failure := _connect(client, broker, self._connected, self._lost):
            raise broker.unreachable(failure)

    @override
    def on_regions(self, names: Sequence[str | None]) -> None:
        self._send_checked(lambda: self._sensors.set_regions(names))
        self._client.subscribe(f"{self._topic}/+/availability")
        try:
            self._send_checked(self._sensors.discovery)
        except InputError as error:
            log.warning(f"{error} Until then, Home Assistant will not find the sensor by itself.")

    @override
    def on_event(self, event: Event, scene: Scene | None, edges: Region | None) -> None:
        self._send_checked(lambda: self._sensors.set_state(event))
        if scene and self._sensors.has_pictures:
            jpeg = to_jpeg(cut_to(scene.frame.picture(), edges), _PICTURE_SIDE)
            self._send_checked(lambda: self._sensors.set_picture(event, jpeg))

    @override
    def on_confidence(self, event: Event) -> None:
        self._send_checked(lambda: self._sensors.set_confidence(event))

    def close(self) -> None:
        """Say that the states can no longer be trusted, and disconnect."""
        with self._lock:
            if self._is_up:
                self._client.publish(f"{self._topic}/availability", "offline", retain=True)
            self._is_up = False
        _disconnect(self._client)

    def _connected(self) -> None:
        with self._lock:
            if self._was_up:
                log.info(f"The broker {self._broker.name} is back.")
                for topic, payload in (self._sensors.discovery() | self._sensors.retained).items():
                    self._client.publish(topic, payload, retain=True)
            self._is_up, self._was_up, self._checked = True, True, set()

    def _heard_of_region(self, client: Client, data: Any, message: MQTTMessage) -> None:
        """Clear a region that is gone, whose last state would otherwise stand for ever."""
        with self._lock:
            stale = (
                self._sensors.without_stranger(message.topic.split("/")[-2])
                if message.retain
                else {}
            )
            for topic, payload in stale.items():
                client.publish(topic, payload, retain=True)

    def _lost(self) -> None:
        if self._is_up:
            log.warning(f"The broker {self._broker.name} is unavailable, and will be tried again.")
        self._is_up = False

    def _acknowledged(
        self, client: Client, data: Any, number: int, reason: ReasonCode, more: Any
    ) -> None:
        if reason.is_failure:
            self._denials[number] = str(reason)

    def _send_checked(self, messages: Callable[[], Messages]) -> None:
        """Publish, and wait for the broker's answer to the first message of each topic."""
        with self._lock:
            payloads = messages()
            payloads = payloads if self._is_up else {}
            new = [topic for topic in payloads if topic not in self._checked]
            sent = {
                topic: self._client.publish(topic, payload, qos=int(topic in new), retain=True)
                for topic, payload in payloads.items()
            }
            self._checked.update(new)
        for topic in new:
            with suppress(RuntimeError):  # The connection was lost, which has been reported.
                sent[topic].wait_for_publish(_SECONDS_TO_ACKNOWLEDGE)
            if reason := self._denials.pop(sent[topic].mid, None):
                raise InputError(
                    f"The broker {self._broker.name} denies the topic {topic}: {reason}. Let this "
                    "user write to it, in the broker's access list."
                )
