"""What a model may write after its prompt, and how that is read: a thought, prose and calls."""
