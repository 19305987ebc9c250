"""Finds the published model from which a run's weights descend, through the runs that lie between."""

from maxdata.config.layers import text_of
from maxdata.config.pretrained import Pretrained
from maxdata.config.saved_runs import read_checkpoint
from maxdata.config.schema import Config
from maxdata.errors import ConfigError, is_outage
from maxdata.log import logger
from maxdata.storage import Location


def source_model(config: Config, checkpoint: Location | None) -> Pretrained | None:
    """None for a model from scratch, or if a run between has been deleted."""
    if config.model.load_hf_model:
        return Pretrained.of(config)
    path, seen = str(checkpoint or ""), set()
    while path and path not in seen and (saved := read_checkpoint(path)):
        seen.add(path)
        if name := text_of(saved.model, "load_hf_model"):
            return _if_still_there(
                Pretrained(name, config.data.hf_access_token, text_of(saved.model, "adapter_base_model"))
            )
        path = text_of(saved.settings, "load_parameters_path") or text_of(saved.settings, "load_full_state_path")
    return None


def _if_still_there(pretrained: Pretrained) -> Pretrained | None:
    try:
        pretrained.config()
    except ConfigError as error:
        if is_outage(error):
            raise
        logger.warning(f"The weights descend from {pretrained.name}, which is gone, so its settings are not used.")
        return None
    return pretrained
