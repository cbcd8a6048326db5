"""Programs that tests start in another process."""
