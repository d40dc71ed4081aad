"""The `[distill]` table, and the options of `distill`."""

from pydantic import Field

from cachepipe.config.base import Options, Section


class DistillSettings(Section):
    """What `distill` does besides the settings of its steps."""

    out: str | None = None
    """A new folder for the model, the report and every step's work."""
    keep_replies: bool = False
    """Learn the replies that the data already has, as in logs, instead of having the teacher write new ones."""
    on_policy: int = Field(default=0, ge=0, le=100)
    """Rounds of on-policy training to add. In each, the student answers every prompt and learns with reverse KL."""
    timing: bool = True
    """Time the student against the teacher, which loads each of them three more times."""


class DistillOptions(Options):
    dry_run: bool = False
    """Check the models, the data and the settings, and list the steps, without loading any weights."""
