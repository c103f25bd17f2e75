"""Segment-batch attention for the H100 (sm_90a), in Pallas Mosaic GPU: TMA copies and `wgmma` products."""

from akvjax.attention.hopper import kernel, pipeline
from akvjax.attention.mosaic.launch import Kernel

__all__ = ["attend"]

attend = Kernel("Hopper", kernel.body, kernel.options, lambda _: pipeline.STEP, blocks_per_multiprocessor=1).attend
