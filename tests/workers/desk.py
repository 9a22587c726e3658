"""Orders events across processes. A step visits the desk over loopback, and stays until it is released."""

import os
import threading
from dataclasses import dataclass, field
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


def visit(url, place, run_id, retried):
    """The step's side. It returns its process's id."""
    connection = HTTPConnection(urlsplit(url).netloc)
    connection.request("GET", f"/{place}", headers={"Pid": os.getpid(), "Run": run_id, "Retried": retried})
    connection.getresponse().close()
    connection.close()
    return os.getpid()


@dataclass(eq=False)
class Visit:
    place: str
    run_id: str
    pid: int
    retried: int
    released: threading.Event = field(default_factory=threading.Event, repr=False)

    def release(self):
        self.released.set()


class Desk(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self._visits = []
        self._open_places = set()
        self._lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def visits(self, place="step"):
        """All that there have been, in order."""
        return [each for each in self._visits if each.place == place]

    def present(self, place="step"):
        return [each for each in self.visits(place) if not each.released.is_set()]

    def open(self, *places):
        """Release who is there, and keep nobody from now on."""
        with self._lock:
            self._open_places.update(places)
            for each in self._visits:
                if each.place in places:
                    each.release()

    def admit(self, visit):
        with self._lock:
            if visit.place in self._open_places:
                visit.release()
            self._visits.append(visit)

    def handle_error(self, *_):
        """A visitor that was killed cannot be answered."""

    def __exit__(self, *_):
        self.shutdown()
        self.open(*(each.place for each in self._visits))
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        header = self.headers.get
        visit = Visit(self.path[1:], header("Run", ""), int(header("Pid", 0)), int(header("Retried", 0)))
        self.server.admit(visit)
        visit.released.wait()
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_):
        pass
