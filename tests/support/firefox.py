"""The subset of Playwright's page API that the tests use, implemented on Selenium for Firefox.

Playwright sends the WebDriver BiDi command `emulation.setMediaFeaturesOverride` for every context,
which Firefox ESR does not implement.
"""

import re
import time
from contextlib import contextmanager, suppress
from functools import partialmethod
from pathlib import Path
from types import SimpleNamespace

from selenium.common import exceptions
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.select import Select

TIMEOUT_SECONDS = 60
_LOCATOR_SCRIPT = Path(__file__).with_name("locators.js").read_text()
_RETRIED_ERRORS = (
    AssertionError,
    exceptions.ElementClickInterceptedException,
    exceptions.NoSuchElementException,
    exceptions.StaleElementReferenceException,
)
_FILL_SCRIPT = """(input, value) => {
    input.focus();
    input.value = value;
    for (const type of ["input", "change"]) input.dispatchEvent(new Event(type, {bubbles: true}));
}"""


def retry_until_timeout(action):
    """Call `action` until it raises none of `_RETRIED_ERRORS`, and return its result."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with suppress(*_RETRIED_ERRORS):
            return action()
        time.sleep(0.1)
    return action()


def _encode_text(text, exact):
    if isinstance(text, re.Pattern):
        return {"value": text.pattern, "isPattern": True}
    return None if text is None else {"value": text, "isExact": exact}


def _convert_key(name):
    return getattr(Keys, re.sub("(?<=.)(?=[A-Z])", "_", name).upper(), name)


class _LocatorFactory:
    def locator(self, selector, has_text=None):
        locator = self.append_step(type="css", selector=selector)
        return locator if has_text is None else locator.filter(has_text)

    def get_by_role(self, role, name=None, exact=False):
        return self.append_step(type="role", role=role, text=_encode_text(name, exact))

    def get_by_label(self, text, exact=False):
        return self.append_step(type="label", text=_encode_text(text, exact))

    def get_by_text(self, text, exact=False):
        return self.append_step(type="text", text=_encode_text(text, exact))


class FirefoxLocator(_LocatorFactory):
    def __init__(self, page, steps):
        self.page, self.steps = page, steps

    def append_step(self, **step):
        return FirefoxLocator(self.page, [*self.steps, step])

    def describe_elements(self):
        script = f"{_LOCATOR_SCRIPT}; return describeElements(arguments[0])"
        return self.page.driver.execute_script(script, self.steps)

    def run_action(self, action, required_states=("visible", "enabled")):
        """Wait for exactly one element that has `required_states`, and pass it to `action`."""

        def attempt_action():
            states = self.describe_elements()
            assert len(states) == 1, f"{len(states)} elements match {self.steps}"
            assert all(states[0][name] for name in required_states), states
            return action(states[0]["element"])

        return retry_until_timeout(attempt_action)

    def filter(self, has_text):
        return self.append_step(type="filter", text=_encode_text(has_text, exact=False))

    def nth(self, index):
        return self.append_step(type="index", index=index)

    first = property(lambda self: self.nth(0))
    last = property(lambda self: self.nth(-1))

    def count(self):
        return len(self.describe_elements())

    def all(self):
        return [self.nth(index) for index in range(self.count())]

    def evaluate(self, function, argument=None):
        return self.run_action(lambda element: self.page.call(function, element, argument), ())

    def bounding_box(self):
        return self.evaluate("element => element.getBoundingClientRect().toJSON()")

    def _move_pointer(self, position):
        self.run_action(lambda element: None)
        self.evaluate("element => element.scrollIntoView({block: 'center'})")
        box = self.bounding_box()
        position = position or {"x": box["width"] / 2, "y": box["height"] / 2}
        actions = ActionChains(self.page.driver, duration=0)
        x, y = (round(box[axis] + position[axis]) for axis in "xy")
        actions.w3c_actions.pointer_action.move_to_location(x, y)
        return actions

    def hover(self, position=None):
        self._move_pointer(position).perform()

    def _click_element(self, element):
        # WebDriver scrolls to the bottom edge, where the upload panel can cover the element.
        self.page.call("element => element.scrollIntoView({block: 'center'})", element)
        element.click()

    def click(self, position=None):
        if position:
            self._move_pointer(position).click().perform()
        else:
            self.run_action(self._click_element)

    def dblclick(self):
        self._move_pointer(None).double_click().perform()

    def set_checked(self, checked):
        self.run_action(
            lambda element: element.is_selected() == checked or self._click_element(element)
        )

    check = partialmethod(set_checked, True)
    uncheck = partialmethod(set_checked, False)

    def fill(self, value):
        self.run_action(lambda element: self.page.call(_FILL_SCRIPT, element, value))

    def press(self, key):
        self.run_action(lambda element: element.send_keys(_convert_key(key)))

    def select_option(self, value=None, label=None):
        def select_in(element):
            texts = {
                option.get_attribute("value"): option.text for option in Select(element).options
            }
            values = [
                key for key, text in texts.items() if key == value or text == (label or value)
            ]
            assert values, texts
            Select(element).select_by_value(values[0])

        self.run_action(select_in)

    def set_input_files(self, paths):
        text = "\n".join(map(str, paths if isinstance(paths, list) else [paths]))
        self.run_action(lambda element: (element.clear(), element.send_keys(text)), ())

    def inner_text(self):
        return self.evaluate("element => element.innerText")

    def all_inner_texts(self):
        return [locator.inner_text() for locator in self.all()]

    def input_value(self):
        return self.evaluate("element => element.value")

    def get_attribute(self, name):
        return self.evaluate("(element, name) => element.getAttribute(name)", name)

    def screenshot(self):
        return self.run_action(lambda element: element.screenshot_as_png, ["visible"])


class FirefoxAssertions:
    """Each method `to_*` has a negation, `not_to_*`."""

    def __init__(self, locator, is_negated=False):
        self._locator, self._is_negated = locator, is_negated

    def __getattr__(self, name):
        if not name.startswith("not_"):
            raise AttributeError(name)
        return getattr(FirefoxAssertions(self._locator, is_negated=True), name.removeprefix("not_"))

    def _wait_until(self, condition):
        def assert_condition():
            states = self._locator.describe_elements()
            assert bool(condition(states)) != self._is_negated, (self._locator.steps, states)

        retry_until_timeout(assert_condition)

    def _wait_for_state(self, name, expected):
        self._wait_until(lambda states: [state[name] for state in states] == [expected])

    def _wait_for_text(self, get_text, expected, is_substring=False):
        def matches_text(text, pattern):
            if isinstance(pattern, re.Pattern):
                return pattern.search(text or "")
            return pattern in text if is_substring else pattern == text

        patterns = expected if isinstance(expected, list) else [expected]
        self._wait_until(
            lambda states: (
                len(states) == len(patterns)
                and all(map(matches_text, map(get_text, states), patterns, strict=True))
            )
        )

    to_be_visible = partialmethod(_wait_for_state, "visible", True)
    to_be_enabled = partialmethod(_wait_for_state, "enabled", True)
    to_be_disabled = partialmethod(_wait_for_state, "enabled", False)
    to_be_checked = partialmethod(_wait_for_state, "checked", True)

    def to_be_hidden(self):
        self._wait_until(lambda states: not any(state["visible"] for state in states))

    def to_have_count(self, count):
        self._wait_until(lambda states: len(states) == count)

    def to_have_text(self, expected):
        self._wait_for_text(lambda state: state["text"], expected)

    def to_contain_text(self, expected):
        self._wait_for_text(lambda state: state["text"], expected, is_substring=True)

    def to_have_value(self, expected):
        self._wait_for_text(lambda state: state["value"], expected)

    def to_have_attribute(self, name, expected):
        self._wait_for_text(lambda state: state["attributes"].get(name), expected)


class FirefoxPage(_LocatorFactory):
    def __init__(self, context):
        self.context = context
        context.driver.switch_to.new_window("window")
        self.handle = context.active_handle = context.driver.current_window_handle
        self.keyboard = SimpleNamespace(
            press=lambda key: ActionChains(self.driver).send_keys(_convert_key(key)).perform()
        )
        self.set_viewport_size(context.viewport)

    @property
    def driver(self):
        """The driver, switched to the window of this page."""
        if self.context.active_handle != self.handle:
            self.context.driver.switch_to.window(self.handle)
            self.context.active_handle = self.handle
        return self.context.driver

    url = property(lambda self: self.driver.current_url)

    def append_step(self, **step):
        return FirefoxLocator(self, [step])

    def goto(self, url):
        self.driver.get(url)

    def reload(self):
        self.driver.refresh()

    def set_viewport_size(self, viewport):
        self.driver.browsing_context.set_viewport(context=self.handle, viewport=viewport)

    def call(self, expression, *arguments):
        """Evaluate `expression` and, if it is a function, call it with `arguments`."""
        script = f"const f = ({expression}); return typeof f == 'function' ? f(...arguments) : f"
        return self.driver.execute_script(script, *arguments)

    def evaluate(self, expression, arg=None):
        return self.call(expression, arg)

    def wait_for_function(self, expression, arg=None):
        def assert_true():
            assert self.evaluate(expression, arg), expression

        retry_until_timeout(assert_true)

    def screenshot(self, path, full_page):
        driver = self.driver
        (driver.save_full_page_screenshot if full_page else driver.save_screenshot)(str(path))

    @contextmanager
    def expect_download(self):
        directory, download = self.context.download_directory, SimpleNamespace()
        for previous_path in directory.iterdir():
            previous_path.unlink()
        yield download

        def get_complete_file():
            paths = list(directory.iterdir())
            assert len(paths) == 1 and paths[0].suffix != ".part" and paths[0].stat().st_size, paths
            return paths[0]

        path = retry_until_timeout(get_complete_file)
        download.value = SimpleNamespace(path=lambda: path, suggested_filename=path.name)


class FirefoxContext:
    """The windows of one test. They share the profile, so `close` deletes cookies and storage."""

    def __init__(self, driver, download_directory, viewport):
        self.driver, self.download_directory, self.viewport = driver, download_directory, viewport
        self.pages, self.errors = [], []
        self._initial_handle = self.active_handle = driver.current_window_handle
        self._error_handler_id = driver.script.add_javascript_error_handler(
            lambda entry: self.errors.append(entry.text)
        )

    def new_page(self):
        self.pages.append(FirefoxPage(self))
        return self.pages[-1]

    def cookies(self):
        return self.driver.get_cookies()

    def close(self):
        self.driver.script.remove_javascript_error_handler(self._error_handler_id)
        for page in self.pages:
            page.evaluate("localStorage.clear()")
            page.driver.delete_all_cookies()
            page.driver.close()
        self.driver.switch_to.window(self._initial_handle)
