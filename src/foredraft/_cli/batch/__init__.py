"""Answers a file of prompts, and resumes where an earlier run stopped."""
