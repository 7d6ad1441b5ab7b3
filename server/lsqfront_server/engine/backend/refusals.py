"""How a method declines. Any layer beneath it may do so on its behalf."""


class Unsuited(Exception):  # noqa: N818 - a method declining is no error
    """This method cannot serve this model or these weights. The message says why."""


class Postponed(Unsuited):
    """Another method is likely to be quicker. If all others fail, this one is forced after all."""
