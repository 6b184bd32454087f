"""Tries the ports of an emulated run without its secret, and prints what each gave away.

Its arguments are the ports, as ADDRESS:PORT. It leaves idle connections open until it is ended.
"""

import contextlib
import json
import os
import socket
import struct
import sys
import time

# How a client of torch's store opens: the magic number, and a ping, which a store would echo.
TORCH_HELLO = struct.pack("<BIB4s", 0, 0x3C85F7CE, 13, b"echo")


def answer_to(where, message):
    heard = b""
    with contextlib.suppress(OSError), socket.create_connection(where, timeout=0.5) as connection:
        connection.sendall(message)
        while more := connection.recv(4096):
            heard += more
    return heard


def main(ports):
    heard, idle = {}, []
    for port in ports:
        where = tuple(port.split(":"))
        messages = (TORCH_HELLO, b"GET / HTTP/1.1\r\n\r\n", b"ha", os.urandom(64), b"\xff" * 20_000_000)
        heard[port] = [answer_to(where, message).hex() for message in messages]
        with contextlib.suppress(OSError):
            idle += [socket.create_connection(where, timeout=5) for _ in range(80)]
    print("heard", json.dumps(heard), flush=True)
    time.sleep(600)


if __name__ == "__main__":
    main(sys.argv[1:])
