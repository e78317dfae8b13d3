"""Starts a fresh process for each load of the adapter, without importing torch again.

The nursery is forked from the worker before anything has run, and forks a child on request. So the adapter cannot
reach the reference, the judge or the result; a load is truly fresh; and CUDA is still free to start in the child.
"""

from __future__ import annotations

import os
import select
import signal
import socket
from collections.abc import Callable, Iterable
from contextlib import suppress

from parity_harness.channel import Channel


class Nursery:
    def __init__(self, serve: Callable[[Channel], None], lifeline: int, private: Iterable[int]) -> None:
        """`lifeline` is a pipe that the command holds open. `private` are descriptors that no child may keep."""
        ours, theirs = socket.socketpair()
        if os.fork():
            theirs.close()
            self._control = Channel(ours)
            return
        try:
            for descriptor in (ours.detach(), *private):
                os.close(descriptor)
            _tend(Channel(theirs), serve, lifeline)
        finally:  # the command or the worker is gone, however it went: leave no process behind
            os.killpg(0, signal.SIGKILL)

    def start(self) -> tuple[int, Channel]:
        ours, theirs = socket.socketpair()
        with theirs:
            self._control.send(None)
            socket.send_fds(self._control.socket, [b"."], [theirs.fileno()])
            return self._control.receive(), Channel(ours)

    def stop(self, pid: int) -> int:
        """End a child. Return its exit status, or minus the signal that ended it."""
        self._control.send(pid)
        status: int = self._control.receive()
        return status


def _tend(control: Channel, serve: Callable[[Channel], None], lifeline: int) -> None:
    while lifeline not in select.select([control.socket.fileno(), lifeline], [], [])[0]:
        pid = control.receive()
        if pid is not None:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            control.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            continue
        (descriptor,) = socket.recv_fds(control.socket, 1, 1)[1]
        if not (pid := os.fork()):
            try:
                control.close()
                os.close(lifeline)
                os.set_inheritable(descriptor, False)
                serve(Channel(socket.socket(fileno=descriptor)))
            finally:
                os._exit(1)
        os.close(descriptor)
        control.send(pid)
