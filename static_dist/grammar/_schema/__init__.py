"""JSON Schemas: as a regular language for the device, and as a matcher with a final check for the host."""
