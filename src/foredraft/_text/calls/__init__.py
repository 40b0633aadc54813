"""Each family's way of writing tool calls: its grammar, and a reader that turns it into JSON."""
