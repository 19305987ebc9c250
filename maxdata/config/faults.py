"""The schema's section for hosts that die or stall."""

from maxdata.config.section import Positive, Section, key


class FaultConfig(Section):
    """Faults"""

    host_timeout_seconds: Positive = key("A host that gives no sign of life for so long ends the job.", 100.0)
    stall_warning_seconds: Positive = key("A host that makes no progress for so long prints its stacks.", 300.0)
    stall_timeout_seconds: Positive = key("A step, or a wait for its data, that takes so long ends the job.", 3600.0)
    setup_timeout_seconds: Positive = key("The same for start-up, the first batch, compiling and saving.", 86400.0)
