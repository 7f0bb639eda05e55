"""What the controller has asked of this trainer."""

from collections.abc import Callable
from concurrent.futures import Future, wait

from rerail.messages import Begin, Heal, Request
from rerail.protocol import Assignment


class Orders:
    """The orders that the agent has passed on. One rank's order takes effect once all ranks know it from a vote."""

    def __init__(self) -> None:
        self._requested: set[str] = set()
        self._assignment: Future[Assignment] = Future()
        self._hear_healing: Callable[[Assignment], None] = lambda _: None

    def pass_healings_to(self, hear: Callable[[Assignment], None]) -> None:
        """`hear` is called on the thread that receives the orders, since the main one may wait for a lost rank."""
        self._hear_healing = hear

    def add(self, order: Begin | Heal | Request) -> None:
        if isinstance(order, Begin):
            self._assignment.set_result(order.assignment)
        elif isinstance(order, Heal):
            self._hear_healing(order.assignment)
        else:
            self._requested.add(order.action)

    @property
    def pause(self) -> bool:
        return "pause" in self._requested

    @property
    def resize(self) -> bool:
        return "resize" in self._requested

    @property
    def leave(self) -> bool:
        return "leave" in self._requested

    def take_checkpoint_request(self) -> bool:
        """True once for each request."""
        if requested := "checkpoint" in self._requested:
            self._requested.remove("checkpoint")
        return requested

    @property
    def is_assigned(self) -> bool:
        return self._assignment.done()

    def wait_for_assignment_up_to(self, seconds: float) -> None:
        wait([self._assignment], seconds)

    def wait_for_assignment(self) -> Assignment:
        """Blocks an understudy until its session begins."""
        return self._assignment.result()
