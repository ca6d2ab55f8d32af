"""The page's main path, in Firefox."""

import time
from pathlib import Path

from selenium import webdriver
from selenium.webdriver import ActionChains, Keys

from onesdaug.classifier.enrolment import Enrolment
from onesdaug.server.listening import answering, listening
from tests.support.servers import until
from tests.support.videos import program


def test_label_accept_undo_check_and_finish(teach, shipped_bundle, stack):
    client = teach(bundle=shipped_bundle, draws=True)
    listener, url = stack.enter_context(listening("127.0.0.1", 0))
    stack.enter_context(answering(listener, client.app))
    options = webdriver.FirefoxOptions()
    options.binary_location = program("firefox-esr")
    options.add_argument("-headless")
    service = webdriver.FirefoxService(program("geckodriver"))
    firefox = stack.enter_context(webdriver.Firefox(options, service))
    firefox.get(url)

    def of(selector, name="textContent"):
        return firefox.execute_script(f"return document.querySelector('{selector}')?.{name}")

    def shows(selector, text):
        until(lambda: text in (of(selector) or "") and not of("body", "className"))
        until(lambda: of(".card.current img", "naturalWidth"))
        time.sleep(0.35)  # The page takes no key for a picture that has only just appeared.

    def click(selector):
        firefox.find_element("css selector", selector).click()

    def stored():
        return sum(Enrolment.load(Path("classes.zip")).counts.values())

    truth = {id: name[:-3] for name, id in client.ids.items()}
    shows("h1", "What are these?")
    for number in range(1, 5):
        ActionChains(firefox).send_keys(
            truth[of(".card.current", "image.id")], Keys.ENTER
        ).perform()
        until(lambda left=8 - number: of("#grid", "childElementCount") == left)
        shows("#toast", "Saved")
    click("nav [href='#review']")
    shows("h1", "Least sure")
    click("#skip")
    shows("#toast", "1 skip")
    click(".card:last-child")
    ActionChains(firefox).send_keys(Keys.ENTER).perform()
    shows("#toast", "1 label")
    assert stored() == 5
    ActionChains(firefox).key_down(Keys.CONTROL).send_keys("z").key_up(Keys.CONTROL).perform()
    shows("#toast", "Undid: 1 label")
    click("nav [href='#check']")
    shows("h1", "How good is it?")
    click("#chips button")
    shows("#accuracy", "of 1 random picture")
    click("nav [href='#finish']")
    until(lambda: "onesdaug classify classes.zip heap" in of("code"))
    assert stored() == 4
