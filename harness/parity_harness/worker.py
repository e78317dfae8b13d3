"""The worker process: imports torch while the command reads upstream, then answers requests one by one."""

from __future__ import annotations

import gc
import os
import socket
import traceback
from typing import Any, NoReturn

from parity_harness.channel import Channel, Stopped
from parity_stubs.errors import ParityError


def main(channel_descriptor: int, lifeline: int) -> NoReturn:
    channel = Channel(socket.socket(fileno=channel_descriptor))
    try:
        _work(channel, lifeline)
    except ModuleNotFoundError as error:
        channel.send(
            ParityError(f"The worker's Python lacks {error.name}. It needs torch, numpy, beartype and jaxtyping.")
        )
        channel.socket.recv(1)  # a socket that is closed with a request unread would lose the answer
    except EOFError:
        pass
    os._exit(0)


def _work(channel: Channel, lifeline: int) -> NoReturn:
    gc.disable()  # importing torch makes millions of objects and no garbage
    import numpy as np
    import torch

    from parity_harness import request as requests
    from parity_harness.jobs import audit, check, diff, record, replay
    from parity_harness.jobs.session import Context
    from parity_harness.sides.nursery import Nursery
    from parity_harness.sides.server import serve
    from parity_harness.stored import Recording

    torch.set_num_threads(1)  # two threads change the order of a long sum
    np.seterr(all="ignore")
    request = channel.receive()
    if not isinstance(getattr(request, "reference", None), Recording):
        import beartype  # noqa: F401  (upstream's own imports, made once for every process that is forked from here)
        import jaxtyping  # noqa: F401
    gc.freeze()
    gc.enable()
    context = Context(Nursery(serve, lifeline, [channel.socket.fileno()]), channel.send)
    jobs: dict[type, Any] = {
        requests.Check: check.check,
        requests.Diff: diff.diff,
        requests.Record: record.record,
        requests.Probe: record.probe,
        requests.Replay: replay.replay,
        requests.Audit: audit.audit,
    }
    while True:
        try:
            answer = jobs[type(request)](request, context)
        except ParityError as error:
            answer = error
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            answer = Stopped(f"parity itself failed ({type(error).__name__}: {error}).")
        channel.send(answer)
        request = channel.receive()
