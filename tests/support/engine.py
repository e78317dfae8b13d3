"""Asks one worker about many adapters, which spares each of them the import of torch."""

import runpy
from dataclasses import replace

from parity_cli.checking.requests import adapter_request, check_request
from parity_cli.settings import Settings
from parity_harness.request import Replay, Runtime
from parity_harness.targets.base import Arguments
from support import ROOT

ADAPTERS = ROOT / "tests" / "adapters"


def corpus(file):
    return runpy.run_path(str(ADAPTERS / f"{file}.py"))


def spec(file, name):
    return f"{ADAPTERS / file}.py:{name}"


class Engine:
    def __init__(self, worker):
        self.worker = worker
        self.requests = {}

    def check(self, adapter, *, verdict_only=False, **settings):
        key = repr(settings)
        if key not in self.requests:
            self.requests[key] = check_request(Settings(adapter=adapter, **settings), None)
        request = replace(self.requests[key], adapter=adapter_request(adapter, None, Arguments()))
        return self.worker.ask(replace(request, verdict_only=verdict_only), 900)

    def replay(self, counterexample, adapter):
        request = Replay(counterexample, adapter_request(adapter, None, Arguments()), None, Runtime())
        return self.worker.ask(request, 900)
