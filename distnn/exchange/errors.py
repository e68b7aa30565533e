"""How a connection fails."""


class ChannelError(ConnectionError):
    """The other end is gone, unreachable or not to be trusted, or this end was closed."""


class ChannelTimeout(ChannelError):
    """The other end made no progress in time."""
