"""The one loop: schedule, price, propose, run, accept, commit, emit."""
