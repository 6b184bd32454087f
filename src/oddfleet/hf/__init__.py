"""The trainers of transformers and TRL, on a fleet. Import this before you make any `TrainingArguments`.

Every rank runs the script as one plain process would, with the same batches. The trainer's own loop goes on counting,
logging and calling back. Only what computes is handed to `oddfleet.Trainer`.
"""

from typing import TYPE_CHECKING, Any

from oddfleet.config.errors import Error

try:
    import accelerate  # noqa: F401
    import transformers
except ImportError as error:
    raise Error(f"oddfleet.hf needs {error.name}. Install oddfleet with its extra: pip install '.[hf]'") from error

from oddfleet.hf.process import run_as_one_process
from oddfleet.hf.trainer import wrap

__all__ = ["DPOTrainer", "SFTTrainer", "Seq2SeqTrainer", "Trainer", "wrap"]

run_as_one_process()
Trainer = wrap(transformers.Trainer)
Seq2SeqTrainer = wrap(transformers.Seq2SeqTrainer)

if TYPE_CHECKING:
    SFTTrainer: Any
    DPOTrainer: Any


def __getattr__(name: str) -> Any:
    """TRL takes seconds to import, so its trainers are wrapped on first use."""
    if name not in __all__:
        raise AttributeError(f"module 'oddfleet.hf' has no attribute {name!r}. For another trainer, use wrap(cls).")
    import trl

    return wrap(getattr(trl, name))
