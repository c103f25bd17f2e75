"""The agent replay: how fast a server or an engine plays agents' conversations, under each way of managing context."""

from akvjax.bench.driver import Run
from akvjax.bench.results import Results
from akvjax.bench.sweep import measure
from akvjax.bench.workload import Workload

__all__ = ["Results", "Run", "Workload", "measure"]
