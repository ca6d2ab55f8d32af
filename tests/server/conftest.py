from contextlib import ExitStack, closing
from dataclasses import replace

import pytest
from fastapi.testclient import TestClient

from onesdaug.classifier import open_classifier
from onesdaug.classifier.enrolment import Enrolment
from onesdaug.classifier.enrolment_lock import LockedEnrolment
from onesdaug.inputs.reader import Reader
from onesdaug.runtime.shared import DeviceOptions, SharedChain
from onesdaug.server.app import create_app
from onesdaug.server.guard import RequestRules
from onesdaug.server.service import Service


@pytest.fixture(scope="module")
def chain(cpu_bundle):
    with SharedChain(cpu_bundle.folder, DeviceOptions()) as opened:
        yield opened


@pytest.fixture
def start(chain, enrolled, tmp_path):
    def started(*, empty=False, plain=False, threshold="auto", bit_depth=None, **rules):
        enrolment = Enrolment.load(enrolled)
        settings = enrolment.header.settings
        enrolment = Enrolment.empty(chain.bundle, settings) if empty else enrolment
        if plain:  # Without views, for tests that send many images.
            settings = settings.replace(views=0)
            enrolment = replace(
                enrolment.with_header(settings=settings), features=enrolment.features[:, :1]
            )
        classifier = open_classifier(
            chain, enrolment, threshold=threshold, reader=Reader(bit_depth)
        )
        service = Service(classifier, LockedEnrolment(tmp_path / "classes.zip"))
        stack.enter_context(closing(service))
        app = create_app(service, RequestRules(**rules))
        client = stack.enter_context(TestClient(app, "http://localhost"))
        client.service = service
        return client

    with ExitStack() as stack:
        yield started
