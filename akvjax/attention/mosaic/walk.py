"""How a thread block walks through its jobs, and each job's steps. A *step* is a few slices with one shift."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from akvjax.attention.mosaic.schedule import Job, Work
from akvjax.attention.plan import LENGTH, PAGE, POSITION, SHIFT, SLOT
from akvjax.cache.timeline import NEVER

Ref = Any


class Step(NamedTuple):
    number: Array
    first_slice: Array
    slices: Array
    whole: Array
    """Whether it is of full length and each of the job's rows sees all of its pages, so that nothing need be masked."""


@dataclass(frozen=True)
class Walk:
    work: Work
    kv_heads: int
    group: int
    window: int | None
    blocks: int
    step: int
    """The most slices in a step."""

    def each_job(self, do: Callable[[Job, Array, Array], Array]) -> Array:
        """Call `do(job, KV head, count of steps)` for each of this block's jobs. It gives the new count."""
        block, jobs = lax.axis_index("block"), self.work.jobs

        def deal(lap: Array) -> tuple[Job, Array]:
            # Jobs come longest first, so dealing them back and forth evens out the blocks' totals.
            dealt = lap * self.blocks + jnp.where(lax.rem(lap, 2) == 0, block, self.blocks - 1 - block)
            index = jnp.minimum(lax.div(dealt, self.kv_heads), jobs.shape[0] - 1)
            return Job(*(jobs[index, field] for field in range(jobs.shape[1]))), lax.rem(dealt, self.kv_heads)

        def do_lap(carried: tuple[Job, Array, Array, Array]) -> tuple[Job, Array, Array, Array]:
            job, kv_head, lap, count = carried
            count = do(job, kv_head, count)
            return *deal(lap + 1), lap + 1, count

        zero = jnp.int32(0)
        return lax.while_loop(lambda carried: carried[0].rows > 0, do_lap, (*deal(zero), zero, zero))[-1]

    def each_step(self, job: Job, count: Array, do: Callable[[Step, Any], Any], state: Any = None) -> tuple[Array, Any]:
        """Thread `state` through a job's steps. Give the new count of steps, and the last state."""
        earliest, latest = lax.div(job.place, self.group), lax.div(job.place + job.rows - 1, self.group)

        def do_step(carried: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
            first, count, state = carried
            slices = self.slices_from(first, job)
            whole = (slices == self.step) & (self.work.whole_from[first] <= earliest)
            if self.window is not None:
                whole &= latest - self.work.slices[first, POSITION] < self.window
            return first + slices, count + 1, do(Step(count, first, slices, whole), state)

        return lax.while_loop(lambda carried: carried[0] < job.stop_slice, do_step, (job.first_slice, count, state))[1:]

    def slices_from(self, first: Array, job: Job) -> Array:
        """How many slices the step has that starts at this one of the job's."""
        return jnp.minimum(self.work.step_slices[first], job.stop_slice - first)

    def slots(self, first: Array, slices: Array) -> Iterator[Array]:
        """A slot in each of a step's pages. Copies are counted in advance, so a short step repeats its first page."""
        slots = [self.work.slices[first + index, SLOT] for index in range(self.step)]
        # Loaded now but chosen as they are used, since Hopper's loader has no registers for both.
        return (jnp.where(index < slices, slot, slots[0]) for index, slot in enumerate(slots))

    def shift(self, step: Step) -> Array:
        return self.work.slices[step.first_slice, SHIFT]

    def positions(self, step: Step, page: Array | int, rows: Array) -> Array:
        """The positions of the keys in these rows of one of a step's pages: `NEVER` for rows outside its slice."""
        slot, length, position = (self.work.slices[step.first_slice + page, at] for at in (SLOT, LENGTH, POSITION))
        within = rows - (slot & (PAGE - 1))
        live = (within >= 0) & (within < jnp.where(page < step.slices, length, 0))
        return jnp.where(live, position + within, NEVER)
