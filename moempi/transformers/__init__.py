"""Expert parallelism for Hugging Face models. Importing it adds ``ep_implementation="moempi"``."""

try:
    from transformers.distributed.expert_parallel import EPImplementationInterface  # noqa: F401
except ImportError as error:
    raise ImportError(
        "moempi.transformers needs transformers 5.27 or later, for its EPImplementation hook; run "
        f"`pip install 'transformers>=5.27' 'torch>=2.10'`. The import said: {error}",
        name="transformers",
    ) from error

from moempi.transformers._implementation import hook_loading as _hook_loading
from moempi.transformers._implementation import register

register()
_hook_loading()

__all__ = ["register"]
