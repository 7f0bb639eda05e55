"""Imports TensorFlow once for all tests, and forks a real standby for each agent that starts one.

An import takes as much CPU as the rest of a short run. `sitecustomize.py` is the other end. A test that depends on a
standby's own process, or on what differs between two interpreters, asks for `cold=True` instead.
"""

import json
import os
import select
import signal
import socket
import sys
import tempfile

from rerail.trainer import standby


def serve(listener):
    """Returns only in a forked standby. Ends when stdin does."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        client, _ = listener.accept()
        _, descriptors, _, _ = socket.recv_fds(client, 1, 4)
        request = json.loads(client.makefile("rb").readline())
        if os.fork() == 0:
            listener.close()
            os.register_at_fork(after_in_child=client.close)  # the client ends with the standby, not with its trainers
            return descriptors, request
        client.close()
        for descriptor in descriptors:
            os.close(descriptor)
    sys.exit()


standby.warm_up()
(*streams, line), request = serve(socket.socket(fileno=int(sys.argv[1])))
os.setsid()
for number, stream in enumerate(streams):
    os.dup2(stream, number)
    os.close(stream)
os.environ.clear()
os.environ.update(request["environment"])
os.chdir(request["directory"])
tempfile.tempdir = None
sys.argv = ["standby", str(line), "cold"]  # since it is warm already
standby.main()
