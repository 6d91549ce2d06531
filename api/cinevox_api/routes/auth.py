"""Cookies for browsers, which send no API key with images, videos, downloads or event streams."""

from functools import partial

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from cinevox_api.middleware.auth import get_bearer_token, get_cookie_names
from cinevox_api.resources import BackendDep
from cinevox_services import keys

router = APIRouter(tags=["keys"])


class LoginResponse(BaseModel):
    key: str | None = Field(description="The new key, if a link's token was sent.")
    role: str = Field(description="The key's role.")
    script_cookie: str = Field(description="The name of the cookie that a script can delete.")


@router.post("/login")
def log_in(backend: BackendDep, request: Request, response: Response) -> LoginResponse:
    """Exchange an API key, or the token of a sign-in link, for a read-only credential.

    Two cookies each have half of it. One is HttpOnly. A page can delete the other, and so sign out
    while the server is unreachable.
    """
    secret, new_key = get_bearer_token(request), None
    if secret.startswith(keys.TOKEN_PREFIX):
        with backend.database.begin_write() as session:
            secret = new_key = keys.redeem_sign_in_token(session, secret)
    credential = keys.Credential(secret)
    with backend.database.begin_read() as session:
        grant = credential.require_role("read", keys.get_grants(session, {credential})[credential])
    http_only_name, script_name = get_cookie_names(request)
    set_cookie = partial(
        response.set_cookie, samesite="strict", secure=request.url.scheme == "https"
    )
    cookie = keys.derive_cookie(secret)
    set_cookie(http_only_name, cookie[: len(cookie) // 2], httponly=True)
    set_cookie(script_name, cookie[len(cookie) // 2 :])
    response.headers["Cache-Control"] = "no-store"
    return LoginResponse(key=new_key, role=grant.role, script_cookie=script_name)


@router.post("/logout", status_code=204)
def log_out(request: Request, response: Response) -> None:
    """Delete the cookies."""
    for name in get_cookie_names(request):
        response.delete_cookie(name, samesite="strict")
