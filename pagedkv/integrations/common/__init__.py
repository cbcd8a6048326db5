"""Code that several integrations share."""
