"""Types, limits, errors and argument checks that the ops and the backends share."""
