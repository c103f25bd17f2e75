"""`measure`: every mode at every concurrency, against a server or an engine."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, cast

from akvjax.bench.driver import Ask, Run, play
from akvjax.bench.modes import MODES
from akvjax.bench.results import Results
from akvjax.bench.workload import Workload
from akvjax.chat.messages import Json
from akvjax.errors import InputError, require_number, require_type

if TYPE_CHECKING:
    from akvjax.chat.template import ChatTemplate
    from akvjax.serving.engine import Engine

_CONVERSATIONS = 1, 4  # played at once, unless a concurrency is given
_MOST_AGENTS = 1024
_DEFAULT_WORKLOAD = Workload()


def measure(
    target: "str | Engine",
    workload: Workload = _DEFAULT_WORKLOAD,
    *,
    modes: Iterable[str] = tuple(MODES),
    concurrency: int | Iterable[int] | None = None,
    stretches: int = 1,
    template: "ChatTemplate | None" = None,
    model: str | None = None,
    fields: Json | None = None,
    progress: Callable[[Run | str], object] = lambda _: None,
) -> Results:
    """Play the workload against a URL that ends in /v1, or against an `Engine` with its `template`.

    For a URL, `model` is needed unless it has only one, and `fields` go in every request. A run that fails or is
    interrupted becomes one of the results' `problems`. `progress` is given each run or problem as it comes.
    """
    sweep, runs, problems = planned(workload, modes, concurrency, stretches), list[Run](), list[str]()
    name, asking = _remote(target, model, fields or {}) if isinstance(target, str) else _local(target, template, model)
    for level, mode in sweep:
        try:
            with asking() as ask:
                runs.append(play(ask, workload, mode, level, stretches))
        except InputError as error:
            problems.append(f"{mode} at concurrency {level}: {error}")
            progress(problems[-1])
        except KeyboardInterrupt:
            problems.append(f"{mode} at concurrency {level} was interrupted, and no later run was started.")
            progress(problems[-1])
            break
        else:
            progress(runs[-1])
    return Results(name, workload, stretches, runs, problems)


def planned(
    workload: Workload, modes: Iterable[str], concurrency: int | Iterable[int] | None, stretches: int
) -> list[tuple[int, str]]:
    """Each run's concurrency and mode, once all are known to be possible."""
    require_type(workload, Workload, "Give a Workload, such as Workload.recorded(files)")
    modes = list(dict.fromkeys([modes] if isinstance(modes, str) else modes))
    concurrency = [count * stretches for count in _CONVERSATIONS] if concurrency is None else concurrency
    levels = list(dict.fromkeys(concurrency if isinstance(concurrency, Iterable) else [concurrency]))
    if unknown := [mode for mode in modes if mode not in MODES]:
        raise InputError(f"There is no mode {unknown[0]!r:.80}. Choose from {', '.join(MODES)}.")
    if not modes or not levels:
        raise InputError("There is nothing to run. Give at least one mode and one concurrency.")
    require_number("stretches", stretches, 1, workload.turns)
    if stretches > 1 and workload.trajectories:
        raise InputError("Recorded trajectories are played whole. Leave stretches out.")
    for level in levels:
        require_number("concurrency", level, 1, _MOST_AGENTS)
        if level % stretches:
            raise InputError(f"{stretches} stretches do not divide a concurrency of {level}. Give a divisor.")
    return list(product(levels, modes))


Asking = Callable[[], AbstractContextManager[Ask]]


def _remote(url: str, model: str | None, fields: Json) -> tuple[str, Asking]:
    from akvjax.bench.remote import Remote

    if not url.startswith(("http://", "https://")):
        raise InputError(f"{url!r:.80} is no URL. Give one such as http://127.0.0.1:30000/v1, or an Engine.")
    remote = Remote(url, model, fields)
    return f"{remote.model} at {remote.url}", lambda: nullcontext(remote)


def _local(engine: "Engine", template: "ChatTemplate | None", model: str | None) -> tuple[str, Asking]:
    from akvjax.bench import local
    from akvjax.chat.template import ChatTemplate
    from akvjax.serving.engine import Engine

    require_type(engine, Engine, "Give a URL or an Engine")
    require_type(template, ChatTemplate, "With an Engine, give template=, the model's ChatTemplate")
    name = f"{model or engine.config.family} in process: {engine.backend} back end, {engine.max_total_tokens:,} slots"
    return name, partial(local.asking, engine, partial(local.history_by, cast(ChatTemplate, template)))
