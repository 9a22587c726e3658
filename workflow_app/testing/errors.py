class WorkflowTestError(AssertionError):
    """The test asks for something that its workflow does not do, or that the kit cannot."""
