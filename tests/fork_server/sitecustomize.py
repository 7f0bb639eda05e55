"""On PYTHONPATH, this makes a new standby hand its job over to `server.py`, and wait in its place."""

import os
import sys

if sys.orig_argv[-3:-2] == ["rerail.trainer.standby"] and sys.orig_argv[-1] == "warm":
    import json
    import socket

    line = int(sys.orig_argv[-2])
    server = socket.socket(socket.AF_UNIX)
    server.connect("\0" + os.environ["RERAIL_TEST_FORK_SERVER"])
    socket.send_fds(server, [b"."], [0, 1, 2, line])
    server.sendall(json.dumps({"environment": dict(os.environ), "directory": os.getcwd()}).encode() + b"\n")
    os.close(line)
    server.recv(1)
    os._exit(0)
