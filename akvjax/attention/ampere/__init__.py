"""Segment-batch attention for the A800 (sm_80), in Pallas Mosaic GPU: `cp.async` copies and `mma` products."""

from akvjax.attention.ampere import kernel, stages
from akvjax.attention.mosaic.launch import Kernel

__all__ = ["attend"]

attend = Kernel("Ampere", kernel.body, kernel.options, stages.step_for, blocks_per_multiprocessor=2).attend
