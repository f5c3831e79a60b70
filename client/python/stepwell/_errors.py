"""The exceptions, one for each code in stepwell.h that a caller could act on."""


class Error(RuntimeError):
    """The base of Stepwell's errors. The message gives the cause and the remedy.

    A call that is refused for its arguments or its timing leaves the optimizer usable, and so do
    Rejoined and a save or a load that fails. Any other error ends its membership of the job. Either
    way the shards hold a whole step.
    """


class Invalid(Error):
    """A call is wrong, or the ranks differ in a setting."""


class Unsupported(Error):
    """Stepwell cannot do this; the message says what to do instead."""


class Exists(Error):
    """The job has stepped already: resume it, or delete it."""


class Timeout(Error):
    """A deadline passed; the message names who was late."""


class Aborted(Error):
    """Another trainer is gone, or this one was expelled from the job."""


class Unavailable(Error):
    """A shard cannot be reached."""


class Exhausted(Error):
    """Memory ran out or a limit was passed, here or on a shard."""


class DataLoss(Error):
    """A shard lost the job's state, and there is no checkpoint: delete the job and start again."""


class Rejoined(Error):
    """The job moved without this trainer, so the call was not made. The optimizer stays usable.

    It is also raised for a step that had only a part of a lost trainer's gradient.

    The model's weights, `step_count` and `progress` are the job's already: go on from those, with
    new gradients.
    """
