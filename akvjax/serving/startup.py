"""The choices made once, when an engine starts: its kernels, each checked against the reference first."""

import ctypes
import logging

import jax
import numpy as np

from akvjax.attention import backends
from akvjax.models.checks import check_backend, check_experts, check_product
from akvjax.models.config import Config
from akvjax.models.loader import Pack, as_it_is

logger = logging.getLogger(__name__)


def choose_backend(name: str, config: Config, pool_dtype: np.dtype) -> str:
    """The attention back end to use at this model's shapes. The CPU's comes with its products."""

    def check(wanted: str) -> None:
        check_backend(wanted, config, pool_dtype)
        if wanted == "cpu":
            from akvjax.models.packed_cpu import packer  # Numba is imported only where it is used

            check_product(config, packer())
            check_experts(config, packer())

    return backends.choose(name, check, jax.local_devices()[0])


def choose_products(asked: str, backend: str, config: Config) -> Pack:
    """How the weights are to be packed. On a GPU, experts have a kernel unless the reference was asked for."""
    if backend == "cpu":
        from akvjax.models.packed_cpu import packer

        return packer()
    if config.mixture and asked != "reference" and jax.default_backend() == "gpu":
        try:
            from akvjax.models.packed_gpu import pack

            check_experts(config, pack)
            return pack
        except Exception as error:
            logger.warning("The experts' GPU kernel cannot be used, so the slower reference is: %s", error)
    return as_it_is


def release_compiler_memory() -> None:
    """glibc would keep the hundreds of megabytes that loading and compiling have freed."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
