"""Logic that is written once and run either way, as a generator that yields its jobs and is sent their results."""

import asyncio
import inspect
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, TypeVar

from akvjax.errors import InputError

Result = TypeVar("Result")
Steps = Generator[Callable[[], Any], Any, Result]
"""A job may give an awaitable. What it raises is raised in the generator."""


def run(steps: Steps[Result]) -> Result:
    resume: Callable[[], Callable[[], Any]] = partial(next, steps)
    while True:
        try:
            job = resume()
        except StopIteration as end:
            return end.value
        try:
            resume = partial(steps.send, result := job())
        except Exception as error:
            resume = partial(steps.throw, error)
        else:
            if inspect.iscoroutine(result):
                result.close()
                raise InputError("The client or a tool is asynchronous. Use await agent.arun(...).")


async def run_async(steps: Steps[Result]) -> Result:
    """Jobs start in a thread, so that one that blocks does not hold up the event loop."""
    resume: Callable[[], Callable[[], Any]] = partial(next, steps)
    while True:
        try:
            job = resume()
        except StopIteration as end:
            return end.value
        try:
            result = await asyncio.to_thread(_without_stop_iteration, job)
            resume = partial(steps.send, await result if inspect.isawaitable(result) else result)
        except Exception as error:
            resume = partial(steps.throw, error)


def _without_stop_iteration(job: Callable[[], Any]) -> Any:
    """A future cannot hold that exception, and would never finish."""
    try:
        return job()
    except StopIteration as error:
        raise RuntimeError("StopIteration") from error
