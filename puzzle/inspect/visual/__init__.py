"""Pictures of data, filters and nets."""
