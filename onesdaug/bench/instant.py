"""A chain whose engines return at once, so that all its time is the runtime's own."""

from __future__ import annotations

from typing_extensions import override

from onesdaug.bundle.manifest import Graph, StoredFile, Target
from onesdaug.engines.base import Backend, Buffers, Launch, Program
from onesdaug.engines.device import Device, Engine
from onesdaug.engines.host import HostMemory
from onesdaug.runtime.chain import Chain


class _Nothing(Program):
    @override
    def bind(self, buffers: Buffers) -> Launch:
        return lambda: None


class _InstantBackend(Backend):
    name = version = device = "instant"

    def __init__(self) -> None:
        self.memory = HostMemory()

    @override
    def files(self, graph: Graph) -> list[StoredFile]:
        return []

    @override
    def load(self, graph: Graph) -> Program:
        return _Nothing()

    @override
    def close(self) -> None:
        self.memory.close()


class InstantChain(Chain):
    """A chain that runs no graph and gives zeros, for timing the runtime's overhead."""

    @override
    def _open(self, target: Target | None, compile: bool) -> Device:
        return Device(_InstantBackend())

    @override
    def _load(self, name: str) -> Engine:
        return Engine(self.device, self.bundle.manifest.graphs[name])
