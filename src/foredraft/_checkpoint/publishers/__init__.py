"""Each publisher's families: how their settings are read, and how their tensors are stored."""
