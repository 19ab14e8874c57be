"""The ways to change Dynamo. Each returns its own undo.

These modules reach Dynamo only when called, so importing one does not import it.
"""
