"""The schema's section for hosts that die or stall."""

from maxdata.config.section import Positive, Section, key


class FaultConfig(Section):
    """Faults"""

    host_timeout_seconds: Positive = key("A host that gives no sign of life for so long ends the job.", 100.0)
