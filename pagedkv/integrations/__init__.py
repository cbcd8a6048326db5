"""Adapters from inference engines to the ops. Importing one does not import its engine."""
