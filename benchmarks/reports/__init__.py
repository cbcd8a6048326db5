"""Tables, plots and console output."""
