"""The one loop: schedule, propose, run, accept, commit, emit."""
