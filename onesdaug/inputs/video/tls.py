"""What FFmpeg's TLS lacks: the cause of a refusal, a chosen certificate, and HLS's segments."""

from __future__ import annotations

import io
import os
import socket
import ssl
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path
from typing import Any, NamedTuple
from urllib import request
from urllib.parse import unquote, urlsplit

from onesdaug.errors import InputError
from onesdaug.inputs.video.addresses import shown

_PORTS = {"https": 443, "rtsps": 322, "rtmps": 443}
_SECONDS_TO_ANSWER, _MOST_BYTES = 10, 256 << 20


class Trust(NamedTuple):
    """How to check a server's certificate."""

    context: ssl.SSLContext
    name: str
    """The name that it must have, for FFmpeg's `verifyhost`."""


def trust_in(url: str) -> Trust | None:
    """Look at a server's certificate, and raise `InputError` if it is not to be trusted.

    One that is itself in `SSL_CERT_FILE` is trusted whatever host it names. Return None if the
    server has no TLS, or does not answer.
    """
    parts = urlsplit(url)
    if parts.scheme not in _PORTS or not parts.hostname:
        return None
    host, port = parts.hostname, parts.port or _PORTS[parts.scheme]
    try:
        try:
            _certificate(host, port, usual := ssl.create_default_context())
            return Trust(usual, host)
        except ssl.SSLCertVerificationError as error:
            refusal = error
        offered = ssl.get_server_certificate((host, port), timeout=_SECONDS_TO_ANSWER)
        if _is_chosen(offered):
            only_it = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            only_it.check_hostname = False
            only_it.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
            only_it.load_verify_locations(cadata=offered)
            return Trust(only_it, _name_in(_certificate(host, port, only_it)))
    except ssl.SSLCertVerificationError as error:
        raise InputError(
            f"The certificate of {shown(url)} is in SSL_CERT_FILE, but is not valid: "
            f"{error.verify_message}. Check this machine's clock, or renew the certificate."
        ) from None
    except OSError:
        return None
    raise InputError(
        f"The certificate of {shown(url)} is not trusted: {refusal.verify_message.rstrip('.')}. If "
        "this is your camera, save its certificate with `openssl s_client -connect "
        f"HOST:{port} </dev/null | openssl x509 >camera.pem`, and set SSL_CERT_FILE=camera.pem."
    )


def fetcher(playlist: str, context: ssl.SSLContext) -> Callable[..., io.BytesIO]:
    """Return a function for PyAV's `io_open`, which gets a playlist and its segments.

    FFmpeg passes no TLS option on to a segment's request. From version 9, it checks those against
    a list of authorities that only Red Hat's systems have.
    """
    given, passwords = urlsplit(playlist), request.HTTPPasswordMgrWithDefaultRealm()
    if given.username:
        server = f"https://{given.netloc.rpartition('@')[2]}"
        passwords.add_password(None, server, unquote(given.username), unquote(given.password or ""))
    opener = request.build_opener(
        request.HTTPSHandler(context=context),
        request.HTTPBasicAuthHandler(passwords),
        request.HTTPDigestAuthHandler(passwords),
    )

    def fetch(url: str, flags: int, options: dict[str, str]) -> io.BytesIO:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https"):
            raise InputError(f"{shown(playlist)} has encrypted segments. Give another stream.")
        asked = request.Request(parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl())
        if end := int(options.get("end_offset", 0)):
            asked.add_header("Range", f"bytes={options['offset']}-{end - 1}")
        try:
            with opener.open(asked, timeout=_SECONDS_TO_ANSWER) as reply:
                return io.BytesIO(reply.read(_MOST_BYTES))
        except (OSError, HTTPException) as error:
            raise InputError(f"Cannot read {shown(playlist)}: {error}. Check the camera.") from None

    return fetch


def _certificate(host: str, port: int, context: ssl.SSLContext) -> dict[str, Any]:
    with (
        socket.create_connection((host, port), _SECONDS_TO_ANSWER) as plain,
        context.wrap_socket(plain, server_hostname=host) as secure,
    ):
        return secure.getpeercert() or {}


def _is_chosen(pem: str) -> bool:
    file = Path(os.environ.get("SSL_CERT_FILE", ""))
    return file.is_file() and b"".join(pem.encode().split()) in b"".join(file.read_bytes().split())


def _name_in(certificate: dict[str, Any]) -> str:
    fields = [*certificate.get("subjectAltName", ()), *sum(certificate["subject"], ())]
    names = [value for key, value in fields if key in ("DNS", "IP Address", "commonName")]
    if not names:
        raise InputError("The camera's certificate names no host at all. Give it one that does.")
    return str(names[0]).replace("*", "any")
