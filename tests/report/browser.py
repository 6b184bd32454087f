"""Headless Chromium without a network, driven by its DevTools protocol over a pipe."""

import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess

_OFFLINE = ["unshare", "--map-root-user", "--net"]
_FLAGS = "--headless --no-sandbox --disable-gpu --disable-dev-shm-usage --no-first-run --disable-background-networking"
_FLAGS += (
    " --disable-component-update --disable-breakpad --disable-extensions --hide-scrollbars --remote-debugging-pipe"
)


def find_browser():
    """The command, or None if there is no browser, or no way to keep it off the network."""
    path = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
    if not path or not shutil.which("unshare") or subprocess.run([*_OFFLINE, "true"], capture_output=True).returncode:
        return None
    return [*_OFFLINE, path, *_FLAGS.split()]


@contextlib.contextmanager
def open_tab(command, profile):
    wiring = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh"]  # It reads 3 and writes 4.
    arguments = [*wiring, *command, f"--user-data-dir={profile}", "about:blank"]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as process:
        try:
            yield Tab(process)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


class Tab:
    def __init__(self, process):
        self.events = []
        self._process, self._numbers, self._unread, self._session = process, itertools.count(1), b"", {}
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Network", "Log", "Runtime"):
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        number = next(self._numbers)
        self._process.stdin.write(
            json.dumps({"id": number, "method": method, "params": params, **self._session}).encode() + b"\0"
        )
        self._process.stdin.flush()
        while (message := self._receive()).get("id") != number:
            pass
        assert "error" not in message, message
        return message["result"]

    def show(self, file, width, scheme, scale=1):
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=900, deviceScaleFactor=scale, mobile=False)
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self.call("Page.navigate", url=file.as_uri())
        self.value("new Promise(done => document.readyState == 'complete' ? done() : addEventListener('load', done))")

    def value(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def heard(self, method):
        return [event["params"] for event in self.events if event["method"] == method]

    def _receive(self):
        while b"\0" not in self._unread:
            more = self._process.stdout.read1()
            assert more, "The browser has ended."
            self._unread += more
        text, _, self._unread = self._unread.partition(b"\0")
        if "method" in (message := json.loads(text)):
            self.events.append(message)
        return message
