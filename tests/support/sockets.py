"""Clients that work on a bare socket, so that they can misbehave."""

import json
import select
import socket
from contextlib import suppress
from http.client import HTTPResponse
from urllib.parse import urlsplit

HEALTH = b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n"


def connect(server, data=b""):
    """The receive buffer is small, so the server soon has to wait if nothing is read."""
    address, connection = urlsplit(server.url), socket.socket()
    connection.settimeout(60)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect((address.hostname, address.port))
    connection.sendall(data)
    return connection


def head(length, route="/v1/completions"):
    """Without a length, the body is chunked."""
    size = "Transfer-Encoding: chunked" if length is None else f"Content-Length: {length}"
    lines = [f"POST {route} HTTP/1.1", "Host: x", "Content-Type: application/json", size, "", ""]
    return "\r\n".join(lines).encode()


def pending(server, body, route="/v1/completions"):
    """A request whose client has yet to read. It leaves when the socket is closed."""
    data = json.dumps(body).encode()
    return connect(server, head(len(data), route) + data)


def reply(connection):
    """Reads one response, and returns its status and its body."""
    with HTTPResponse(connection) as response:
        response.begin()
        return response.status, response.read()


def is_closed(connection):
    """Whether the server has closed it. This discards what the server has sent."""
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    with suppress(ConnectionError):
        while True:
            if not poll.poll(0):
                return False
            if not connection.recv(1 << 16):
                break
    return True
