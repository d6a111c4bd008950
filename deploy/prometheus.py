"""`--metrics-port`: the job's status for Prometheus, behind the job's credentials.

Node 0's launcher serves it, so the address lasts through the job's restarts.
"""

import hmac
import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from headrace.core.credentials import Credentials
from headrace.core.errors import JobError
from headrace.core.notices import say
from headrace.deploy.admin import Admin
from headrace.proto import transport
from headrace.proto.endpoints import is_numeric, joined

_GAUGES = {  # Steps are no counters, since a recovery takes them back.
    "step": "The steps taken.",
    "epoch": "The epoch of fit, from 1.",
    "loss": "The mean loss of the latest steps.",
    "learning_rate": "The rate in force.",
    "samples_per_second": "Of all trainers, over the last five seconds.",
    "skipped_steps": "Those with a gradient that was not finite.",
    "checkpoint_step": "The step of the newest checkpoint.",
    "idle_seconds": "Since the trainers last did anything together.",
}
_STATES = "starting", "training", "paused", "stopping", "finished", "failed"


class _Status(Collector):
    def __init__(self, job: Admin) -> None:
        self._job = job

    def collect(self) -> Iterator[Metric]:
        status = None
        with suppress(JobError):
            status = self._job.status()
        yield GaugeMetricFamily("headrace_up", "Whether server 0 answers.", bool(status))
        if not status:
            return
        for name, text in _GAUGES.items():
            if status[name] is not None:
                yield GaugeMetricFamily(f"headrace_{name}", text, float(status[name]))
        if staleness := status["staleness"]:
            yield GaugeMetricFamily("headrace_staleness", "The job's mean.", staleness["mean"])
        yield CounterMetricFamily("headrace_restarts", "After failures.", status["restarts"])
        states = GaugeMetricFamily("headrace_state", "1 for the job's state.", labels=["state"])
        for state in _STATES:
            states.add_metric([state], state == status["state"])
        yield states
        yield from _of_processes(status)


def _of_processes(status: dict[str, Any]) -> list[Metric]:
    who, awaited = ["role", "rank"], status["stall"]["waiting_for"] if status["stall"] else []
    memory = GaugeMetricFamily("headrace_memory_bytes", "Resident memory.", labels=who)
    stalls = GaugeMetricFamily("headrace_awaited", "1 if a stalled job waits for it.", labels=who)
    seconds = CounterMetricFamily("headrace_seconds", "Time spent.", labels=[*who, "on"])
    for role in ("trainer", "pserver"):
        for process in status[f"{role}s"]:
            labels = [role, str(process["rank"])]
            stalls.add_metric(labels, " ".join(labels) in awaited)
            if process["memory"]:
                memory.add_metric(labels, process["memory"])
            for heading, spent in (process["seconds"] or {}).items():
                seconds.add_metric([*labels, heading], spent)
    return [memory, stalls, seconds]


@contextmanager
def serving_metrics(job: Admin, host: str, port: int, credentials: Credentials) -> Iterator[None]:
    registry = CollectorRegistry()
    registry.register(_Status(job))
    [(header, expected)] = transport.metadata(credentials)
    everywhere = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
    address = host if is_numeric(host) else everywhere  # As the servers do.

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            if not hmac.compare_digest(self.headers.get(header, "").encode(), expected.encode()):
                self.send_error(HTTPStatus.UNAUTHORIZED, "It does not carry this job's token")
                return
            body = generate_latest(registry)
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", CONTENT_TYPE_LATEST)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def handle(self) -> None:
            with suppress(OSError):  # A caller's failure is not the job's news.
                super().handle()

        def log_message(self, format: str, *args: Any) -> None:
            pass

    class Listener(ThreadingTCPServer):
        allow_reuse_address = daemon_threads = True
        address_family = socket.AF_INET6 if ":" in address else socket.AF_INET

    try:
        listener = Listener((address, port), Handler)
    except OSError as error:
        raise JobError(f"cannot serve metrics on {joined(host, port)}: {error.strerror}") from None
    if credentials.tls:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        folder = credentials.token_file.parent
        context.load_cert_chain(folder / "tls.crt", folder / "tls.key")
        # The handshake is left to the caller's own thread, so a slow caller holds up no other.
        listener.socket = context.wrap_socket(listener.socket, True, do_handshake_on_connect=False)
    threading.Thread(target=listener.serve_forever, daemon=True).start()
    scheme = "https" if credentials.tls else "http"
    say(f"metrics are at {scheme}://{joined(host, listener.server_address[1])}/metrics")
    with listener:
        try:
            yield
        finally:
            listener.shutdown()
