"""The errors that a caller may want to tell apart."""


class SramTooSmall(ValueError):
    """The schedule does not fit in SRAM. `least` is the smallest size, in words, that it does fit in."""

    def __init__(self, message: str, least: int) -> None:
        super().__init__(message, least)  # both, so that it survives pickling
        self.least = least

    def __str__(self) -> str:
        return str(self.args[0])


class TooLarge(ValueError):
    """The request would take too long, or too much of the host's memory. The message gives the limit."""


class ScheduleError(ValueError):
    """A schedule broke a rule of the machine, such as computing on a tile that is not in SRAM."""
