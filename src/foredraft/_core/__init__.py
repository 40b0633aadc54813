"""The records and interfaces through which engine, drafters and back ends meet."""
