class ForedraftError(Exception):
    """Every error that foredraft raises on purpose. The message names the cause."""


class OptionError(ForedraftError, ValueError):
    """An option or a prompt that cannot be used."""
