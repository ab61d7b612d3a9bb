"""The exceptions. All but `ArgumentError` and `Cancelled` end the communicator, on every rank."""


class Error(RuntimeError):
    """Anything that Ringfold reports."""

    __module__ = "ringfold"


class ArgumentError(Error, ValueError):
    """An argument or a setting makes no sense. Nothing was sent."""

    __module__ = "ringfold"


class Cancelled(Error):
    """A receive was cancelled, by `Pending.cancel` or by closing its communicator."""

    __module__ = "ringfold"


class MismatchError(Error):
    """Two ranks made different calls."""

    __module__ = "ringfold"


class Unreceived(Error):
    """A rank left without receiving messages that had been sent to it. Only closing raises this."""

    __module__ = "ringfold"


class _Blame(Error):
    def __init__(self, message: str, rank: int = -1) -> None:
        super().__init__(message)
        self.rank = rank
        """The rank at fault."""


class RankLost(_Blame):
    """A rank died, left, or can no longer be reached."""

    __module__ = "ringfold"


class RankTimeout(_Blame):
    """A rank is alive, but made no progress for the whole timeout."""

    __module__ = "ringfold"


class Aborted(_Blame):
    """A rank aborted the communicator, or was interrupted during a call."""

    __module__ = "ringfold"
