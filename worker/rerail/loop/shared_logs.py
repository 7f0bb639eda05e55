"""Giving every rank what a callback that only rank 0 runs has put into an epoch's logs."""

from rerail.exchange import parcels
from rerail.frameworks import adapters, keras_callbacks
from rerail.frameworks.interfaces import Callback, Logs
from rerail.loop.run import Run
from rerail.objects import values


class SharedLogs:
    """Those of one `fit`."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.is_on = False
        """Set once it is known that every rank was given the same callbacks, and so will come to each exchange."""

    def after(self, callback: Callback) -> Callback:
        """A callback for every rank, which passes on what this one has left in rank 0's logs."""
        made: Callback = adapters.of(callback).keras.callbacks.LambdaCallback(on_epoch_end=self._share)
        return made

    def _share(self, _: int, logs: Logs) -> None:
        group, course, arrays = self._run.group, self._run.course, values.Arrays()
        if not self.is_on or group.workers == 1:
            return
        with course.unseen():
            own = {name: keras_callbacks.as_value(log) for name, log in logs.items() if not group.seat}
            encoded = values.encode({name: log for name, log in own.items() if values.can_encode(log)}, arrays)
            first = values.decode(*parcels.unpack(group.gather_packed([encoded, arrays])[0]))
        if group.seat:  # a script that knows its rank may log values of each rank's own
            logs.update(first | logs if course.knows_rank else first)
