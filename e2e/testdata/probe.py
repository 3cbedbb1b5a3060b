"""Evaluates one line of Python at a time, and answers each with one line.

The answer is the value, "ok" for none, or the name of the errno or exception.
"""
import ctypes, errno, fcntl, os, resource, signal, socket, ssl, struct, subprocess, sys, termios, time
from socket import *

libc = ctypes.CDLL(None, use_errno=True)
setdefaulttimeout(60)


def syscall(number, *args):
    if libc.syscall(number, *args) < 0:
        raise OSError(ctypes.get_errno(), "")


def tcp(host, port=7777):
    return create_connection((host, port))


def udp(family=AF_INET):
    return socket(family, SOCK_DGRAM)


def unix(path, kind=SOCK_STREAM):
    client = socket(AF_UNIX, kind)
    client.connect(path)
    return client


def proxy():
    return tcp("127.0.0.1", int(os.environ["HTTP_PROXY"].rsplit(":", 1)[1]))


def tunnel(target):
    client = proxy()
    client.sendall(f"CONNECT {target} HTTP/1.1\r\n\r\n".encode())
    if b" 200 " not in client.recv(4096):
        raise PermissionError(errno.EPERM, "")
    return client


def ping(client):
    client.sendall(b"x")
    return client.recv(1).decode() or "closed"


def rest(client):
    return repr(b"".join(iter(lambda: client.recv(65536), b"")))


def say(client, data):
    client.sendall(data)
    client.shutdown(SHUT_WR)
    return rest(client)


def is_direct(client):
    return client.getsockname()[0] not in ("127.0.0.1", "::ffff:127.0.0.1", "::1")


def hello(name):
    out = ssl.MemoryBIO()
    outcome(ssl._create_unverified_context().wrap_bio(ssl.MemoryBIO(), out, server_hostname=name).do_handshake)
    return out.read()


def outcome(attempt, *args):
    try:
        value = attempt(*args)
    except OSError as failure:
        return errno.errorcode.get(failure.errno, type(failure).__name__)
    except Exception as failure:
        return repr(failure)
    return str(value) if isinstance(value, (str, int, list, tuple, set)) else "ok"


def evaluate(line):
    try:
        code = compile(line, "line", "eval")
    except SyntaxError:
        code = compile(line, "line", "exec")
    return eval(code, globals())


for line in sys.stdin:
    print(outcome(evaluate, line), flush=True)
