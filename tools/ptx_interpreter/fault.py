"""What the interpreter raises."""


class Fault(Exception):
    """The kernel did something that is wrong on a GPU. The message ends with the PTX line."""
