"""`evaluate`: tasks × policies against an endpoint, concurrently and resumably."""

import inspect
import secrets
import threading
from collections import Counter
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, field, replace
from multiprocessing.pool import ThreadPool
from typing import TYPE_CHECKING, Any, NamedTuple

from openai import APIError, APIStatusError

from akvjax.agent.conversation import Policy
from akvjax.agent.cost import Prices, cost, read_prices
from akvjax.agent.endpoint import NoReplyError
from akvjax.agent.functions import Function
from akvjax.agent.loop import Agent
from akvjax.chat.messages import Json
from akvjax.errors import InputError, require_number, require_type
from akvjax.study.evaluation.attempts import attempt
from akvjax.study.evaluation.grading import matches
from akvjax.study.evaluation.results import ResultsFile, digest, policy_digest, task_digest
from akvjax.study.evaluation.scores import Evaluation, Run
from akvjax.study.evaluation.tasks import Task
from akvjax.study.naming import Policies, read_policies
from akvjax.study.records import File

if TYPE_CHECKING:
    from akvjax.chat.template import ChatTemplate

PATIENCE = 8
"""How many runs in a row the endpoint may fail, beyond those that run at once, before the rest are left."""


class EndpointError(RuntimeError):
    """The endpoint failed, so runs are missing. `evaluation` has the tasks that every policy finished, if any did."""

    def __init__(self, message: str, evaluation: Evaluation | None = None) -> None:
        super().__init__(message)
        self.evaluation = evaluation


def evaluate(
    client: Any,
    tasks: Iterable[Task],
    policies: Policies,
    *,
    model: str | None = None,
    results: File | None = None,
    concurrency: int = 8,
    max_turns: int | None = None,
    prices: Prices | str = "minimax-m2.7",
    grade: Callable[[Task, str], bool] = matches,
    template: "ChatTemplate | None" = None,
    progress: Callable[[int, int], object] = lambda done, total: None,
    **options: Any,
) -> Evaluation:
    """Run every task under every policy, but for the runs that the file `results` has already.

    `client` is an `OpenAI` or an `akvjax.Service`, whose cache is flushed before each policy. `options` go into every
    request. The temperature is 0 unless they give another, or None for the endpoint's own.
    """
    listed, named = _read_tasks(tasks, max_turns), read_policies(policies)
    options = {name: value for name, value in ({"temperature": 0.0} | options).items() if value is not None}
    require_number("concurrency", concurrency, 1, 1024)
    if taken := options.keys() & {"tools", "policy", "system", "transcript", "messages"}:
        raise InputError(f"The tasks and policies decide {min(taken)}. Leave it out.", param=min(taken))
    Agent(client, **options)  # it refuses bad arguments, before any work is done
    served = _served(client)
    if not (model := model or served):
        raise InputError("The endpoint does not list exactly one model. Give the model's name, or check the address.")
    if (shown := model if served in (None, "default") else str(served)) == "default" and results is not None:
        raise InputError("The model is named 'default', so its results could be taken for another's. Give its name.")

    of_task = {task.id: digest(model, served, options, task_digest(task)) for task in listed}
    of_policy = {name: policy_digest(policy) for name, policy in named.items()}
    jobs = {
        (task.id, name): _Job(digest(of_task[task.id], of_policy[name]), task, name, policy)
        for task in listed
        for name, policy in named.items()
    }
    distinct, file = {job.key: job for job in jobs.values()}, None if results is None else ResultsFile(results)
    runner = _Runner(client, {"model": model, "template": template} | options, shown, read_prices(prices), grade, file)
    done = {key: runner.graded(distinct[key], line) for key, line in (file.read(distinct) if file else {}).items()}

    progress(len(done), len(distinct))
    failure, in_a_row = None, 0
    with closing(runner.outcomes([job for key, job in distinct.items() if key not in done], concurrency)) as outcomes:
        for key, outcome in outcomes:
            if isinstance(outcome, Run):
                done[key], in_a_row = outcome, 0
                progress(len(done), len(distinct))
            else:
                failure, in_a_row = outcome, in_a_row + 1
                if in_a_row >= concurrency + PATIENCE:
                    break

    whole = [task.id for task in listed if all(jobs[task.id, name].key in done for name in named)]
    runs = {name: [replace(done[jobs[id, name].key], policy=name) for id in whole] for name in named}
    evaluation = Evaluation(shown, runs)
    if failure:
        remedy = "Run this again to do only those" if file else "Give a results file to keep the others"
        message = f"The endpoint failed, and {len(distinct) - len(done)} of {len(distinct)} runs are missing. {remedy}."
        raise EndpointError(f"{message} Its last error: {failure!s:.500}", evaluation if whole else None) from failure
    return evaluation


class _Job(NamedTuple):
    key: str
    task: Task
    name: str
    policy: Policy


@dataclass(frozen=True)
class _Runner:
    """No run may find another's tokens in the server's cache, or it would look cheap. So each prompt starts with a tag.

    A server may hold anything, so there the tag is random. A `Service` can be flushed between policies, so there a
    task's tag is fixed: every policy gets the same prompts, and results repeat.
    """

    client: Any
    arguments: Json
    model: str
    prices: Prices
    grade: Callable[[Task, str], bool]
    file: ResultsFile | None
    stop: threading.Event = field(default_factory=threading.Event)

    def outcomes(self, jobs: list[_Job], concurrency: int) -> Generator[tuple[str, Run | Exception], None, None]:
        pool = ThreadPool(concurrency)  # its threads are daemons, so Ctrl-C does not wait for a slow server
        try:
            if _is_service(self.client):
                for name in dict.fromkeys(job.name for job in jobs):
                    self.client.engine.flush()
                    yield from pool.imap_unordered(self._run, [job for job in jobs if job.name == name])
            else:
                yield from pool.imap_unordered(self._run, jobs)
        finally:
            self.stop.set()
            pool.terminate()
            if _is_service(self.client):  # its engine steps in these threads
                pool.join()

    def graded(self, job: _Job, line: Json) -> Run:
        """From what was recorded, so that a new grader or new prices need no new runs."""
        passed = not line["limit"] and bool(self.grade(job.task, line["reply"]))
        recorded = {name: line[name] for name in ("reply", "limit", "messages", "tools", "usage", "operations")}
        return Run(
            job.task.id, job.name, passed, cost(line["usage"], self.prices).total, len(line["usage"]), **recorded
        )

    def _run(self, job: _Job) -> tuple[str, Run | Exception]:
        tag = int(digest(job.task.id), 16) if _is_service(self.client) else secrets.randbits(64)
        system = f"Run {tag % 10**10:010}. {job.task.system}"
        agent = Agent(self.client, job.task.tools, policy=job.policy, system=system, **self.arguments)
        try:
            reply, limit = attempt(agent, job.task, self.stop)
        except (APIError, NoReplyError) as error:
            return job.key, error
        tools = [Function(tool).schema for tool in job.task.tools]
        run = self.graded(job, vars(agent.transcript) | {"reply": reply, "limit": limit, "tools": tools})
        if self.file:
            self.file.append(job.key, {"model": self.model} | vars(run))
        return job.key, run


def _read_tasks(tasks: Iterable[Task], max_turns: int | None) -> list[Task]:
    remedy = "Give a list of tasks, such as lookup_tasks(20) or read_tasks(questions, corpus)"
    require_type(tasks, Iterable, remedy)
    if not (listed := list(tasks)):
        raise InputError(f"There is no task. {remedy}.")
    for task in listed:
        require_type(task, Task, remedy)
    [(id, count)] = Counter(task.id for task in listed).most_common(1)
    if count > 1:
        raise InputError(f"{count} tasks have the id {id!r:.80}. Give each its own.")
    return listed if max_turns is None else [replace(task, max_turns=max_turns) for task in listed]


def _is_service(client: Any) -> bool:
    return callable(client.chat)


def _served(client: Any) -> str | None:
    """The endpoint's model, if it has only one. Such a server may answer to any name."""
    if _is_service(client):
        return client.name
    if inspect.iscoroutinefunction(inspect.unwrap(client.chat.completions.create)):
        raise InputError("This client is asynchronous. Give an OpenAI one, which works in a notebook too.")
    try:
        listing = client.get("/models", cast_to=object)
    except APIError as error:
        if not isinstance(error, APIStatusError) or error.status_code not in (403, 404, 405, 501):
            problem = f"Cannot list the models at {client.base_url.copy_with(userinfo=b'')}: {error!s:.500}"
            raise EndpointError(f"{problem} Check the address and the key, and that the server is ready.") from error
        return None
    models = listing.get("data") or [] if isinstance(listing, dict) else []
    return models[0].get("id") if len(models) == 1 else None
