"""A request that changes something, as a tracker's or a notifier's does, is sent by rank 0."""

import io
import traceback
from functools import partial
from typing import Any

from matex_comm.replicas.files.patches.binding import Function
from matex_comm.runtime import patching

from .once import Once

_WHAT = "an HTTP request"
_SAFE = ("GET", "HEAD", "OPTIONS")


def _patch_requests(once: Once, requests: Any) -> None:
    def send(original: Function, session: Any, request: Any, **kwargs: Any) -> Any:
        call = partial(original, session, request, **kwargs)
        if request.method in _SAFE or not once.meet(f"sends an HTTP {request.method}"):
            return call()
        own = []

        def on_rank_0() -> Any:
            own.append(call())
            copy = requests.Response()
            vars(copy).update(vars(own[0]), _content=own[0].content, request=None, history=[])
            return copy

        response = once.share(on_rank_0, _WHAT)
        if own:
            return own[0]
        response.request = request
        session.cookies.update(response.cookies)
        return response

    patching.wrap(requests.Session, "send", send)


def _patch_urllib(once: Once, module: Any) -> None:
    """Below the handlers for errors, redirections and cookies, which so run on every rank."""
    import http.client

    def do_open(original: Function, handler: Any, kind: Any, request: Any, **kwargs: Any) -> Any:
        call, method = partial(original, handler, kind, request, **kwargs), request.get_method()
        if method in _SAFE or not once.meet(f"sends an HTTP {method}"):
            return call()

        def on_rank_0() -> tuple[dict[str, Any], bytes]:
            with call() as response:
                names = ("status", "code", "reason", "msg", "headers", "version", "url")
                return {name: getattr(response, name) for name in names}, response.read()

        fields, body = once.share(on_rank_0, _WHAT)
        response = http.client.HTTPResponse(_Recording(body), method=method)  # type: ignore[arg-type]
        vars(response).update(fields, length=len(body), chunked=False, will_close=True)
        return response

    patching.wrap(module.AbstractHTTPHandler, "do_open", do_open)


class _Recording:
    """As much of a socket as a response needs."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(io.BytesIO(self._data))  # type: ignore[type-var]


def _patch_http(once: Once, module: Any) -> None:
    def putrequest(original: Function, connection: Any, method: str, *args: Any, **kw: Any) -> Any:
        if method not in _SAFE:
            once.warn(f"an HTTP {method} goes to {connection.host} from every rank")
        return original(connection, method, *args, **kw)

    patching.wrap(module.HTTPConnection, "putrequest", putrequest)


def _patch_socket(once: Once, module: Any) -> None:
    """Any other client: mail, databases, httpx, aiohttp."""

    def connect(original: Function, socket: Any, address: Any) -> Any:
        remote = socket.family in (module.AF_INET, module.AF_INET6)
        if remote and socket.type == module.SOCK_STREAM and not _is_http():
            once.warn(f"every rank connects to {address[0]}:{address[1]} and makes its requests")
        return original(socket, address)

    for name in ("connect", "connect_ex"):
        patching.wrap(module.socket, name, connect)


def _is_http() -> bool:
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return any(name in ("http.client", "urllib3.connection") for name in callers)


PATCHES = {
    "requests": _patch_requests,
    "urllib.request": _patch_urllib,
    "http.client": _patch_http,
    "socket": _patch_socket,
}
