"""The web page's sign-in, sign-out and roles, and its response headers."""

import pytest

from cinevox_services.keys import create_sign_in_token
from tests.support.browser import (
    allow_errors,
    click_button,
    expect,
    fill_fields,
    open_monitored_page,
    open_view,
    save_screenshot,
    sign_in,
)
from tests.support.harness import assert_problem_response, create_http_client

pytest_plugins = ["tests.support.browser_fixtures"]

FETCH_STATUS = "async () => (await fetch('/videos?limit=1')).status"


def test_sign_in_token_is_single_use_and_cookie_is_read_only(browser, harness):
    with harness.backend.database.begin_write() as session:
        token = create_sign_in_token(session)
    with open_monitored_page(browser, harness.server.url) as page:
        page.goto(f"{harness.server.url}/#token={token}")
        expect(page.get_by_role("heading", name="Results")).to_be_visible()
        assert token not in page.url
        cookies = page.context.cookies()
    attributes = sorted((cookie["httpOnly"], cookie["sameSite"]) for cookie in cookies)
    assert attributes == [(False, "Strict"), (True, "Strict")]
    halves = dict(sorted((cookie["name"], cookie["value"]) for cookie in cookies))
    with create_http_client(harness.server.url) as http:
        for name, value in halves.items():
            assert_problem_response(http.get("/videos", headers={"Cookie": f"{name}={value}"}), 401)
        http.cookies.update(halves)
        assert http.get("/videos").status_code == 200
        for method, path in (("POST", "/models"), ("DELETE", "/videos/x"), ("GET", "/keys")):
            assert_problem_response(http.request(method, path), 401)
        for secret in (token, "".join(halves.values())):
            response = http.post("/login", headers={"Authorization": f"Bearer {secret}"})
            assert_problem_response(response, 401)
        harness.client.delete(f"/keys/{harness.client.items('keys')[0]['id']}")
        assert_problem_response(http.get("/videos"), 401)


@pytest.mark.browser_core
def test_sign_out_without_server_invalidates_cookie_and_clears_all_tabs(proxied_page, proxy):
    page, other_tab = proxied_page, proxied_page.context.new_page()
    other_tab.goto(f"http://127.0.0.1:{proxy.port}/#/server")
    expect(other_tab.locator("h1")).to_have_text("Server")
    assert page.evaluate(FETCH_STATUS) == 200
    proxy.blocked_request = b"HTTP/1.1"
    click_button(page, "Sign out")
    expect(page.locator("h1")).to_have_text("Sign in")
    expect(other_tab.get_by_role("alert")).to_have_text("You signed out in another tab.")
    save_screenshot(other_tab, "sign-in")
    proxy.blocked_request = None
    allow_errors(page, "401")
    assert page.evaluate(FETCH_STATUS) == 401


def test_read_key_has_no_write_controls_and_revocation_clears_the_view(page, harness, study):
    open_view(page, "server")
    fill_fields(page, {"Name": "reader"})
    page.get_by_label("Role").select_option("read")
    click_button(page, "Create a key")
    secret = page.locator("code").inner_text()
    click_button(page, "Sign out")
    open_view(page, "results")
    sign_in(page, secret)
    for route in ("results", "data/recordings", "jobs", "analyse", f"results/{study.model.id}"):
        open_view(page, route)
        expect(page.locator("main form, a[href^='#/analyse']:not([hidden])")).to_have_count(0)
        for name in ("Delete", "Rename", "Cancel", "Run again"):
            expect(page.get_by_role("button", name=name)).to_have_count(0)

    open_view(page, "results")
    allow_errors(page, "401")
    harness.client.delete(f"/keys/{harness.client.items('keys')[0]['id']}")
    page.evaluate("dispatchEvent(new Event('focus'))")
    expect(page.locator("h1")).to_have_text("Sign in")
    expect(page.get_by_role("alert")).to_contain_text("revoked")


def test_page_sets_content_security_policy_on_every_path(harness):
    for path in ("/", "/page/index.html"):
        policy = harness.http.get(path).headers["Content-Security-Policy"]
        assert "frame-ancestors 'none'" in policy
