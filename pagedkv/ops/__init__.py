"""The public ops: validation, backend selection and registration with torch."""
