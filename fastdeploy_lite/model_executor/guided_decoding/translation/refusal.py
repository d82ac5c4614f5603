class UnenforceableError(ValueError):
    """A constraint that a reply cannot be held to. The message names the cause."""
