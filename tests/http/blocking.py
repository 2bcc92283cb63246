"""One blocking face for the four kinds of scheduler, so that one suite can test them all."""

import asyncio
import contextlib
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor

import slotwise

KINDS = ("Scheduler", "AsyncScheduler", "Client", "AsyncClient")


class Blocking:
    """An asyncio object, whose methods run on a loop in another thread."""

    def __init__(self, target, loop):
        vars(self).update(target=target, loop=loop)

    def __setattr__(self, name, value):
        setattr(self.target, name, value)

    def __getattr__(self, name):
        member = getattr(self.target, name)
        if not inspect.ismethod(member):
            return member

        async def call(args, options):
            result = member(*args, **options)
            result = await result if inspect.isawaitable(result) else result
            return Blocking(result, self.loop) if isinstance(result, slotwise.AsyncHeldLease) else result

        return lambda *args, **options: asyncio.run_coroutine_threadsafe(
            call(args, options), self.loop
        ).result()

    def __enter__(self):
        return self.__aenter__()

    def __exit__(self, *exception):
        return self.__aexit__(*exception)


class Site:
    """Opens schedulers of one kind, on the server if there is one and otherwise on the folder."""

    def __init__(self, kind, server, folder):
        self.kind, self.server, self.folder = kind, server, folder
        self.loop = asyncio.new_event_loop()
        self.complaints = []
        self.loop.set_exception_handler(lambda _, context: self.complaints.append(context))
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()
        self._opened = contextlib.ExitStack()
        self.in_background = ThreadPoolExecutor().submit
        self.admin = self.open(token=server and server.token)

    def open(self, token="", **options):
        """A client has no grant unless it is given one, so that `owner_id` means the same for every kind."""
        kind = getattr(slotwise, self.kind)
        if self.server:
            opened = kind(self.server.url, token=token, **options)
        else:
            opened = kind(self.folder, durability="process", **options)
        self._opened.enter_context(opened := self._wrapped(opened))
        return opened

    def event(self):
        """What `signal=` takes, and a function that sets it."""
        event = asyncio.Event() if "Async" in self.kind else threading.Event()
        return event, self._wrapped(event).set

    def _wrapped(self, target):
        return Blocking(target, self.loop) if "Async" in self.kind else target

    def close(self):
        self._opened.close()
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()
        assert self.complaints == []


def totals(scheduler, resource_id):
    return next(each for each in scheduler.status(limit=0).resources if each.resource_id == resource_id)


def load(scheduler, resource_id):
    """How many slots are held, and how many requests wait."""
    status = totals(scheduler, resource_id)
    return status.busy_slots, status.queue_depth
