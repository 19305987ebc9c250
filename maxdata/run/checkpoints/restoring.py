"""Restores arrays with Orbax."""

import contextlib
import inspect
import logging
import sys
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath  # type: ignore[import-untyped]

from maxdata.model.lora import Weights
from maxdata.run.checkpoints.damage import Damaged, reading_together
from maxdata.run.checkpoints.failures import may_be_damage, summary, told
from maxdata.storage import Location


def restore_weights(checkpoint: Location, abstract: Weights) -> Weights:
    return dict(restore(checkpoint, {"params": abstract})["params"])


def restore(checkpoint: Location, abstract: dict[str, Any]) -> Any:
    """Each host reads the shards that it needs, in the types and shardings of `abstract`."""
    restore_args = ocp.checkpoint_utils.construct_restore_args(abstract)
    arguments = ocp.args.PyTreeRestore(abstract, restore_args, partial_restore=True)
    # A Checkpointer would have the other hosts wait for one that has failed.
    with reading_together(checkpoint), contextlib.closing(ocp.PyTreeCheckpointHandler()) as handler:
        try:
            ocp.metadata.get_step_metadata(str(checkpoint))  # A CheckpointManager would stumble over it later.
            restored = handler.restore(epath.Path(str(checkpoint / "items")), args=arguments)
        except Exception as error:  # Orbax wraps TensorStore's errors in a bare Exception.
            sys.unraisablehook = _ignore_abandoned_reads
            logging.getLogger("asyncio").addFilter(_is_not_of_a_further_read)
            if may_be_damage(error):
                raise Damaged(checkpoint, summary(error)) from None
            raise told(error, f"Cannot restore the checkpoint {checkpoint}", "Mend that and run again.") from None
        if not all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(restored)):
            raise Damaged(checkpoint, "items/_METADATA does not list all arrays")
    return restored


def _ignore_abandoned_reads(unraisable: Any) -> None:
    """Each read that was still under way would print a traceback."""
    if not inspect.iscoroutine(unraisable.object) and "Event loop is closed" not in str(unraisable.exc_value):
        sys.__unraisablehook__(unraisable)


def _is_not_of_a_further_read(record: logging.LogRecord) -> bool:
    """If several arrays are damaged, the first is told."""
    return "exception was never retrieved" not in record.getMessage()
