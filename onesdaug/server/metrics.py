"""What the server tells Prometheus."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)


class Metrics:
    """One server's Prometheus metrics: requests, latency, batches, the queue and the enrolment."""

    def __init__(self, counts: Callable[[], Mapping[str, int]]) -> None:
        self.registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        self.requests = Counter(
            "onesdaug_requests", "Requests answered.", ["route", "status"], registry=own
        )
        self.seconds = Histogram(
            "onesdaug_request_seconds", "Time to answer.", ["route"], buckets=_SECONDS, registry=own
        )
        self.batches = Histogram(
            "onesdaug_batch_images",
            "Images classified together.",
            buckets=(1, 2, 4, 8, 16, 32),
            registry=own,
        )
        self.queued = Gauge("onesdaug_queue_requests", "Requests in the queue.", registry=own)
        classes = Gauge("onesdaug_classes", "Enrolled classes.", registry=own)
        classes.set_function(lambda: len(counts()))
        examples = Gauge("onesdaug_examples", "Enrolled examples.", registry=own)
        examples.set_function(lambda: sum(counts().values()))
