"""`cachepipe serve`: a read-only HTTP server for one cache, finished or growing. The ordinary reader is its client."""

import asyncio
import base64
import errno
import hmac
import logging
import re
import resource
import secrets
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from threading import Lock
from typing import TYPE_CHECKING, ClassVar

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, JSONResponse, PlainTextResponse, Response
from starlette.routing import Route
from uvicorn.protocols.http.h11_impl import H11Protocol

from cachepipe.cache.format import records
from cachepipe.cache.format.records import Counts, FileRecord
from cachepipe.cache.ledger import Ledger
from cachepipe.cache.locate import open_ledger
from cachepipe.cache.mirror import checked_path
from cachepipe.cache.store.base import private_folder
from cachepipe.cache.store.local import LocalStore
from cachepipe.cache.store.tokens import (
    ORIGIN_VARIABLE,
    TOKEN_VARIABLE,
    WebOrigin,
    bearer_token,
    is_loopback,
    is_wildcard,
    token_file,
)
from cachepipe.cache.verify import Findings
from cachepipe.config.commands import ServeOptions
from cachepipe.config.storage import StorageSettings
from cachepipe.errors import CachepipeError, InputError
from cachepipe.results.inspection import InspectResult, Server
from cachepipe.runtime.background import in_background, map_ahead
from cachepipe.runtime.durable import replace_text
from cachepipe.runtime.retries import StoreError

if TYPE_CHECKING:
    from markupsafe import Markup

log = logging.getLogger(__name__)
_RECORD = re.compile(r"plan\.json|manifest\.json|assets/index\.json|commits/(end|[0-9]{8})\.json")
_SHARD = re.compile(r"shards/([0-9]{8})-.*")
_IMAGE = re.compile(r"images/[0-9a-f]{2}/[0-9a-f]{32}")
_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
_REQUEST_SECONDS = 10  # for a client to send a request's headers
_SHUTDOWN_SECONDS = 5  # for responses to finish when the server is closed
_STATUS_FIELDS = {"complete", "units", "committed_units", *Counts().summary(), "images", "image_bytes"}


def start_server(manifest: str, storage: StorageSettings, options: ServeOptions) -> Server:
    """Serve the cache that `manifest` names from a background thread, until the result is closed."""
    ledger = open_ledger(manifest, storage)
    chosen = None if options.no_token else bearer_token()
    with ExitStack() as cleanup:
        listener, url = listen(options.host, options.port, chosen)
        cleanup.enter_context(listener)
        token = None
        if not options.no_token:
            token = cleanup.enter_context(registered_token(options.host, listener.getsockname()[1], chosen))
        running = cleanup.enter_context(_running(_http_server(ledger, token), listener))
        file = str(token_file(WebOrigin.of(url))) if token and not chosen else None
        return Server(url=url, location=ledger.store.location, token_file=file).attach(running, cleanup.pop_all())


def listen(host: str, port: int, token: str | None) -> tuple[socket.socket, str]:
    """Bind a socket, and return it with its URL. A non-loopback address needs a `token` that the user chose."""
    if not token and not is_loopback(host):
        raise InputError(
            f"Other machines could reach {host or 'that address'}, so it needs a bearer token. Put a long random one "
            f"in {TOKEN_VARIABLE}, here and on the student nodes, and leave out --no-token."
        )
    try:
        server = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error.strerror}. Change --host or --port.") from None
    url_host = f"[{host}]" if ":" in host else host
    return server, f"http://{url_host}:{server.getsockname()[1]}"


@contextmanager
def registered_token(host: str, port: int, chosen: str | None) -> Iterator[str]:
    """Yield the `chosen` token or a new one, and write the token files through which this user's readers find it.

    The files are removed after the block. For a `chosen` token they are empty, so it is never written to disk.
    """
    token = chosen or secrets.token_hex(32)
    hosts = [host, "::1" if ":" in host else "127.0.0.1", socket.gethostname()] if is_wildcard(host) else [host]
    with ExitStack() as stack:
        for path in (token_file(WebOrigin("http", each, port)) for each in hosts):
            try:
                private_folder(path.parent)
                replace_text(path, "" if chosen else token)
                stack.callback(path.unlink, missing_ok=True)
            except (OSError, InputError):
                if not chosen:
                    raise InputError(
                        f"Cannot keep a token in {path.parent}. Put a long random one in {TOKEN_VARIABLE}."
                    ) from None
                log.warning("Cannot write in %s, so every reader must set %s.", path.parent, ORIGIN_VARIABLE)
        yield token


@contextmanager
def _running(http: uvicorn.Server, listener: socket.socket) -> Iterator[Future[None]]:
    """Run a server on a background thread during the block. Yields a future that is done when the server stops."""
    running = in_background(http.run, [listener])
    try:
        while not http.started:
            if wait([running], timeout=0.01).done:
                raise CachepipeError("The server could not start.") from running.exception()
        yield running
    finally:
        http.should_exit = True
        wait([running], timeout=2 * _SHUTDOWN_SECONDS)


def _http_server(ledger: Ledger, token: str | None) -> uvicorn.Server:
    """Configure the server. It has no access log, so nothing that a client sends is recorded."""

    class Protocol(_ImpatientProtocol):
        _waiting: ClassVar = {}  # each server has its own, since a connection belongs to its server's thread

    logging.getLogger("asyncio").addFilter(_is_not_about_descriptors)
    config = uvicorn.Config(
        application(ledger, token),
        http=Protocol,
        access_log=False,
        log_config=None,  # uvicorn's default configuration would close the calling program's log handlers
        log_level="error",
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        backlog=max(1, _descriptor_limit() // 32),
    )
    return _Server(config)


class _Server(uvicorn.Server):
    """Accepts a few connections at a time, so that a burst cannot take every descriptor before any is dropped.

    asyncio uses one `backlog` both for that number and for the kernel's queue, which should stay long.
    """

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for each in sockets or ():
            each.listen(socket.SOMAXCONN)


class _ImpatientProtocol(H11Protocol):
    """HTTP/1.1 that drops a connection whose request does not arrive. uvicorn itself would wait for ever.

    Each connection takes a file descriptor, and so does each file that is being sent. Once connections hold half of
    the descriptors, the connection that has waited longest is dropped immediately.
    """

    _waiting: ClassVar[dict["_ImpatientProtocol", asyncio.TimerHandle]]  # oldest first

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if self._waiting and len(self.connections) > _descriptor_limit() // 2:
            next(iter(self._waiting))._drop()
        self._start_waiting()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self.cycle and not self.cycle.response_complete:
            self._stop_waiting()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self.cycle.response_complete and not self.transport.is_closing():  # or the next request is already here
            self._start_waiting()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def _start_waiting(self) -> None:
        self._stop_waiting()
        self._waiting[self] = self.loop.call_later(_REQUEST_SECONDS, self._drop)

    def _stop_waiting(self) -> None:
        if timer := self._waiting.pop(self, None):
            timer.cancel()

    def _drop(self) -> None:
        self._stop_waiting()
        self.transport.close()  # this still sends what is left of a response


def _descriptor_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _is_not_about_descriptors(record: logging.LogRecord) -> bool:
    """Filter out asyncio's tracebacks about running out of descriptors. It retries those connections itself."""
    return not (record.exc_info and getattr(record.exc_info[1], "errno", None) == errno.EMFILE)


def application(ledger: Ledger, token: str | None) -> Starlette:
    """Build the web application: the cache's page at /, its counts at /status, and its files under their names."""
    view = _View(Ledger(ledger.store, ledger.plan))

    def guarded(endpoint: Callable[[Request], Response]) -> Callable[[Request], Response]:
        """Wrap an endpoint so that it checks the token or the host first, and turns our errors into statuses."""

        def answer(request: Request) -> Response:
            if token and not hmac.compare_digest(_offered_token(request), token.encode()):
                challenge = {"WWW-Authenticate": 'Basic realm="cachepipe"'}
                return PlainTextResponse("This needs the token: as a bearer, or as the password.", 401, challenge)
            # Without this, any web page could read the cache by pointing its own name at loopback.
            if not token and not is_loopback(request.url.hostname or ""):
                return PlainTextResponse("Leave out --no-token to serve under other host names.", 403)
            try:
                response = endpoint(request)
            except CachepipeError as error:
                transient = isinstance(error, StoreError) and error.transient
                response = PlainTextResponse(str(error), 503 if transient else 422)
            response.headers.update(_HEADERS)
            return response

        return answer

    routes = {
        "/": lambda _: HTMLResponse(view.page()),
        "/status": lambda _: JSONResponse(view.summary().model_dump(include=_STATUS_FIELDS)),
        "/{name:path}": lambda request: view.file(request.path_params["name"]),
    }
    return Starlette(routes=[Route(path, guarded(endpoint)) for path, endpoint in routes.items()])


class _View:
    """Answers the requests about one cache, and keeps its counts and sample documents between them."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger, self.store = ledger, ledger.store
        self._lock = Lock()
        self._counted: set[int] = set()
        self._counts = Counts()
        self._sampled_units = 0
        self._samples: list[Markup] = []

    def page(self) -> str:
        """Render the cache's HTML page. The sample documents are rebuilt only when the sampled units change."""
        from cachepipe.report.cache_page import SAMPLED_UNITS, cache_page, sample_sections  # these load torch

        summary = self.summary()
        with self._lock:
            units = min(summary.committed_units, SAMPLED_UNITS)
            if units != self._sampled_units:
                self._sampled_units, self._samples = units, sample_sections(self.ledger)
        return cache_page(summary, self._samples, refresh=not summary.complete)

    def summary(self) -> InspectResult:
        """Describe the cache, with its progress and its counts so far. Nothing is checked, so `ok` is None."""
        findings = Findings(self.store.location, ledger=self.ledger)
        with self._lock:  # each commit is read once, however often the summary is requested
            committed = set(self.ledger.committed_units())
            if not self._counted <= committed:  # a repair has deleted some commits
                self._counted, self._counts = set(), Counts()
            commits = map_ahead(self.ledger.find_commit, committed - self._counted, self.store.threads)
            added = Counts.total(commit.counts for commit in commits if commit)
            self._counted, self._counts = committed, Counts.total([self._counts, added])
            findings.counts, findings.committed_units = self._counts, len(committed)
        findings.units = self.ledger.units()
        complete = self.store.size(records.MANIFEST) is not None
        return findings.summary().model_copy(update={"ok": None, "complete": complete})

    def file(self, name: str) -> Response:
        """Respond with a record, an image, or a file that a record lists. Any other name gets a 404."""
        listed = self._listed(name)
        is_image = self.ledger.plan.identity.has_images and _IMAGE.fullmatch(name)  # only a commit tells its name
        if (listed or is_image or _RECORD.fullmatch(name)) and self.store.size(name) is not None:
            if isinstance(self.store, LocalStore):
                return FileResponse(self.store.path(name), media_type="application/octet-stream")
            if listed is None:
                return Response(
                    self.store.read(name), media_type=f"application/{'octet-stream' if is_image else 'json'}"
                )
            with checked_path(self.store, listed) as path:
                return FileResponse(path, media_type="application/octet-stream")
        return PlainTextResponse("The cache has no such file.", 404)

    def _listed(self, name: str) -> FileRecord | None:
        """Return the record of a shard's or an asset's file, or None if the cache does not list it."""
        record: records.Commit | records.Assets | None = None
        if match := _SHARD.fullmatch(name):
            record = self.ledger.find_commit(int(match[1]))
        elif name.startswith("assets/") and name != records.ASSETS:
            record = self.ledger.find_assets()
        return next((file for file in record.files() if file.name == name), None) if record else None


def _offered_token(request: Request) -> bytes:
    """Return the request's bearer token, or its password, since a browser cannot send a bearer token."""
    scheme, _, value = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
    if scheme.lower() == b"basic":
        with suppress(ValueError):
            return base64.b64decode(value).partition(b":")[2]
    return value if scheme.lower() == b"bearer" else b""
