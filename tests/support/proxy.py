"""A loopback TCP proxy that throttles or drops responses, and counts or interrupts requests."""

import re
import socket
import socketserver
import threading
import time
from contextlib import suppress


class FaultProxy(socketserver.ThreadingTCPServer):
    """Forwards to `upstream_port`.

    A connection is closed after `max_response_bytes`, or at a request that contains
    `blocked_request`. Each 64 kB of a response is delayed by `delay_seconds`. A connection is
    also closed when `request_byte_count` passes an element of `cut_positions`. `upload_offsets`
    lists (`request_byte_count`, offset) for each `Upload-Offset` header.
    """

    daemon_threads = True

    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream_port, self.port = int(upstream_port), self.server_address[1]
        self.max_response_bytes, self.delay_seconds = float("inf"), 0.0
        self.blocked_request = None
        self.connection_count, self.request_byte_count = 0, 0
        self.cut_positions, self.upload_offsets = [], []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        proxy, byte_count = self.server, 0
        proxy.connection_count += 1
        with socket.create_connection(("127.0.0.1", proxy.upstream_port)) as upstream:
            threading.Thread(target=self.forward_requests, args=(upstream,), daemon=True).start()
            with suppress(OSError):
                while byte_count < proxy.max_response_bytes and (data := upstream.recv(2**16)):
                    time.sleep(proxy.delay_seconds * len(data) / 2**16)
                    self.request.sendall(data)
                    byte_count += len(data)
                upstream.shutdown(socket.SHUT_RDWR)

    def forward_requests(self, upstream):
        with suppress(OSError):
            while data := self.request.recv(2**16):
                if self.server.blocked_request is not None and self.server.blocked_request in data:
                    break
                if not self.count_request_bytes(data):
                    break
                upstream.sendall(data)
        with suppress(OSError):
            upstream.shutdown(socket.SHUT_RDWR)

    def count_request_bytes(self, data):
        """Return False if the connection must be cut."""
        proxy = self.server
        if data.startswith(b"PATCH") and (match := re.search(rb"(?i)upload-offset: (\d+)", data)):
            proxy.upload_offsets.append((proxy.request_byte_count, int(match[1])))
        proxy.request_byte_count += len(data)
        if (
            is_cut := bool(proxy.cut_positions)
            and proxy.request_byte_count > proxy.cut_positions[0]
        ):
            del proxy.cut_positions[0]
        return not is_cut
